"""Both backends take the steps of torch's own optimisers."""

import math

import pytest
import torch
from torch import nn

from comparison import DEVICE, assert_close, randn
from gatefuse.kernels import eager, fused, select
from gatefuse.recipes.training.adamw import AdamW
from gatefuse.recipes.training.muon import Muon
from gatefuse.recipes.training.optimizer import GAINS
from running import metric, read_config, refusal, train

BACKENDS = pytest.mark.parametrize("backend", ["eager", "fused"])
ITERATIONS = pytest.mark.parametrize("iteration", ["express3", "express4", "jordan5"])
STEPS = [(0.1, 1.0), (0.3, 0.25), (0.05, 0.6)]  # the rate, and the factor that clips


def full(value):
    return pytest.param(value, marks=pytest.mark.full)


def take_steps(ours, theirs, pairs):
    """`pairs` holds each of our weights with the parts of it that are theirs."""
    for weight, _ in pairs:
        weight.grad = torch.zeros_like(weight)
    for lr, clip in STEPS:
        for weight, parts in pairs:
            for part, grad in zip(parts, weight.grad.normal_().chunk(len(parts)), strict=False):
                part.grad = clip * grad
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
        ours.send_rates()
        ours.step(torch.tensor(clip, device=DEVICE))
        theirs.step()


@BACKENDS
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.0, 0.5)])
def test_adamw_takes_torchs_steps_and_keeps_its_state(backend, betas):
    values = [randn(1), randn(130, 131), randn(7, 5).T, randn(0, 3), randn(9, dtype=torch.float64)]
    values += [randn(16) for _ in range(33 * (betas[0] == 0))]  # more than one launch takes
    mine, torchs = ([nn.Parameter(each.clone()) for each in values] for _ in range(2))
    options = {"betas": betas, "weight_decay": 0.5}
    ours = AdamW([{"params": mine}], select(backend), **options)
    theirs = torch.optim.AdamW(torchs, **options)
    take_steps(ours, theirs, [(a, [b]) for a, b in zip(mine, torchs, strict=True)])
    for got, wanted in zip(mine, torchs, strict=True):
        assert_close(got, wanted, 2e-6)
        for name, stored in theirs.state[wanted].items():
            assert_close(ours.state[got][name], stored, 2e-5)  # on a GPU, 1 - β is taken in fp32


@BACKENDS
def test_adamw_leaves_no_trace_of_a_step_that_the_scaler_skips(backend):
    weight, scaler = nn.Parameter(randn(5)), torch.GradScaler(DEVICE)
    before, optimizer = weight.detach().clone(), AdamW([{"params": [weight]}], select(backend))
    for factor, steps in ((torch.inf, 0), (1, 1)):
        scaler.scale(weight.sum() * factor).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer, torch.ones((), device=DEVICE))
        scaler.update()
        optimizer.zero_grad()
        assert optimizer.state[weight]["step"] == steps
        assert_close(weight, before * (1 - 1e-5 * steps) - 1e-3 * steps, 1e-6)


@BACKENDS
@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("gain", "rule"), [("tuned", "original"), ("muon", "match_rms_adamw")])
def test_each_part_takes_the_steps_that_torchs_muon_gives_it_alone(backend, graphs, gain, rule):
    shapes = {(32, 16): 2, (16, 16): 1} | ({(40, 16): 1} if gain == "tuned" else {(16, 40): 1})
    packed = {nn.Parameter(randn(*shape, scale=0.01)): n for shape, n in shapes.items()}
    pairs = [(w, [nn.Parameter(p.clone()) for p in w.detach().chunk(n)]) for w, n in packed.items()]
    options = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.5}
    ours = Muon(packed, GAINS[gain], select(backend), graphs, "jordan5", **options)
    alone = [part for _, parts in pairs for part in parts]
    take_steps(ours, theirs := torch.optim.Muon(alone, adjust_lr_fn=rule, **options), pairs)
    for weight, parts in pairs:
        assert_close(weight, torch.cat(parts), 5e-2)  # both iterate in bf16
        momenta = torch.cat([theirs.state[part]["momentum_buffer"] for part in parts])
        assert_close(ours.state[weight]["momentum_buffer"], momenta, 1e-6)


@pytest.mark.parametrize(
    "shape",
    [(1, 150, 135), (2, 72, 24), (0, 8, 8), (1, 1, 9), full((2, 270, 300)), full((2, 136, 328))],
    ids=str,
)
def test_newton_schulz_on_ragged_tiles_is_as_close_to_float64_as_eager(shape):
    stack = randn(*shape, dtype=torch.bfloat16)
    exact = eager.orthogonalised(stack.double(), "express3")
    got, plain = (backend.orthogonalised(stack, "express3") for backend in (fused, eager))
    assert (got - exact).norm() <= 1.5 * (plain - exact).norm() + 1e-2
    assert torch.equal(got, fused.orthogonalised(stack, "express3"))


@BACKENDS
@ITERATIONS
def test_newton_schulz_leaves_a_matrix_of_zeros_alone(backend, iteration):
    zeros = torch.zeros(1, 16, 48, device=DEVICE).bfloat16()
    assert not select(backend).orthogonalised(zeros, iteration).any()


@pytest.mark.parametrize("shape", [(19, 7), full((24, 136)), full((16, 16))], ids=str)
@pytest.mark.parametrize("is_strided", [False, full(True)])
def test_descent_inside_the_last_product_is_that_of_the_two_ops(shape, is_strided):
    rows, columns = shape
    weights = [randn(parts * rows, columns) for parts in (1, 2, 1)]
    if is_strided:
        weights[0] = randn(columns, rows).T
    stack, scalars = randn(4, *shape, dtype=torch.bfloat16), torch.tensor([0.3, 0.9], device=DEVICE)
    wanted = [weight.clone() for weight in weights]
    eager.descend(wanted, fused.orthogonalised(stack, "express4").flatten(0, 1), *scalars)
    fused.descend_orthogonally(weights, stack, "express4", *scalars)
    assert_close(torch.cat(weights), torch.cat(wanted), 1e-5)


def with_singular_values(shape, values):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    return (left * values @ right).to(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("shape", [(160, 48), (48, 160), (64, 64)], ids=str)
@pytest.mark.parametrize("decay", [1, 3])
@pytest.mark.parametrize("iteration", ["express3", full("jordan5")])
def test_newton_schulz_stays_accurate_where_a_few_directions_outweigh_the_rest(
    shape, decay, iteration
):
    stack = with_singular_values(shape, 1e-4 * torch.arange(1.0, 1 + min(shape)) ** -decay)[None]
    exact = eager.orthogonalised(stack.double(), iteration)
    got, plain = (backend.orthogonalised(stack, iteration) for backend in (fused, eager))
    assert (got - exact).norm() <= 2.5 * (plain - exact).norm()


@pytest.mark.parametrize(("iteration", "least"), [("express3", 0.008), ("express4", 0.0025)])
def test_polar_express_takes_its_range_of_singular_values_near_1(iteration, least):
    smaller = torch.linspace(math.log(1.01 * least), 0, 2000, dtype=torch.float64).exp()
    stack = torch.stack([torch.ones_like(smaller), smaller], dim=1).diag_embed()
    values = eager.orthogonalised(stack, iteration).diagonal(0, 1, 2)
    assert 0.55 <= values.min() <= values.max() <= 1.251


@pytest.mark.parametrize("backend", ["eager", full("fused")])
@pytest.mark.parametrize("iteration", ["express3", "express4"])
def test_rounding_makes_no_singular_value_run_away(backend, iteration):
    count = 8 if backend == "fused" and DEVICE == "cpu" else 2000
    spectra = torch.rand(count, 1, 4) * torch.arange(1.0, 5) ** (-4 * torch.rand(count, 1, 1))
    stack = with_singular_values((count, 4, 8), spectra)
    largest = torch.linalg.matrix_norm(select(backend).orthogonalised(stack, iteration).float(), 2)
    assert 0.4 < largest.min() <= largest.max() < 1.4


def test_run_stores_its_iteration_and_cannot_change_it(small):
    arguments = (*small, "optimizer=tuned", "train.steps=2")
    run_dir = train(*arguments, "optimizer.newton_schulz=jordan5")
    assert read_config(run_dir)["optimizer"]["newton_schulz"] == "jordan5"
    assert metric(run_dir) != metric(train(*arguments))
    changed = refusal(f"run_dir={run_dir}", "optimizer.newton_schulz=express3")
    assert "cannot change optimizer.newton_schulz" in changed


@pytest.mark.parametrize("limit", [None, 1.0, 1e4])
def test_norm_and_clip_are_those_of_torch(limit):
    grads = [randn(1), randn(130, 131), randn(7, 5).T, randn(0, 3), randn(9, dtype=torch.bfloat16)]
    grads += [randn(16) for _ in range(33 * (limit == 1))]  # more than one launch takes
    wanted = eager.norm_and_clip([grad.float() for grad in grads], limit)
    for got, value in zip(fused.norm_and_clip(grads, limit), wanted, strict=True):
        assert_close(got, value, 1e-6)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_norm_shows_a_gradient_that_is_not_finite(value):
    norm, _ = fused.norm_and_clip([randn(3), randn(5) * value], 1.0)
    assert not norm.isfinite()
