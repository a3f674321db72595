import functools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from cases import fp8_sites, mixture_inputs, targets
from comparison import DEVICE, assert_as_accurate, assert_close, error, evaluate, randn
from gatefuse.kernels import eager, fused, register_backend, select
from gatefuse.kernels.fused import _linear_cross_entropy as chunked
from gatefuse.kernels.plugins import PLUGINS
from gatefuse.recipes.base import machine

LINEAR = (fused.linear_cross_entropy, eager.linear_cross_entropy, reference.linear_cross_entropy)


@pytest.fixture(params=["cross_entropy", "linear fp32", "linear bf16"])
def loss(request, backend):
    """A loss of 6 tokens and 11 classes, and its arguments but for the target."""
    if request.param == "cross_entropy":
        return backend.cross_entropy, {"logits": randn(6, 11)}
    dtype = torch.bfloat16 if "bf16" in request.param else torch.float32
    arguments = {"x": randn(6, 16, dtype=dtype), "weight": randn(11, 16, dtype=dtype)}
    return backend.linear_cross_entropy, arguments


def test_every_target_ignored_gives_zeros(loss):
    function, arguments = loss
    target = torch.full((6,), 3, device=DEVICE)
    results = evaluate(function, arguments | {"target": target, "ignore_index": 3})
    assert all((x == 0).all() for x in results.values())


@pytest.mark.parametrize("bad", [11, -1, 2**32 + 1])
def test_target_out_of_range_gives_nan(loss, bad):
    function, arguments = loss
    target = torch.tensor([0, 1, bad, 3, 4, 5], device=DEVICE)
    assert function(**arguments, target=target).isnan()
    assert (
        function(**arguments, target=target, reduction="none").isnan().tolist()
        == (target == bad).tolist()
    )


def test_nan_in_the_input_shows(loss):
    function, arguments = loss
    next(iter(arguments.values()))[2, 7] = math.nan
    assert function(**arguments, target=targets(11, 6)).isnan()


def test_two_losses_share_their_logits(backend):
    def two(module):
        first, second = targets(11, 6), targets(11, 6)
        return lambda logits: (
            module.cross_entropy(logits, first) + 3 * module.cross_entropy(logits, second)
        )

    arguments = {"logits": randn(6, 11)}
    torch.manual_seed(1)
    got = evaluate(two(backend), arguments)
    torch.manual_seed(1)
    assert_close(got["d_logits"], evaluate(two(reference), arguments)["d_logits"])


def test_logits_of_minus_infinity_are_classes_ruled_out(backend):
    logits, target = randn(3, 9000), torch.tensor([8000, 8500, 8999], device=DEVICE)
    logits[:, :5000] = -math.inf
    wanted = torch.nn.functional.cross_entropy(logits, target)
    assert_close(backend.cross_entropy(logits, target), wanted)


@pytest.mark.parametrize("scale", [30, 1e4])
def test_logits_far_above_the_target_are_exact(scale):
    x = randn(40, 16, dtype=torch.bfloat16)
    x[20:] *= scale  # the first rows need no repair
    arguments = {"x": x, "weight": randn(300, 16, dtype=torch.bfloat16), "target": targets(300, 40)}
    got = evaluate(fused.linear_cross_entropy, arguments)
    baseline = evaluate(eager.linear_cross_entropy, arguments)
    for name, wanted in evaluate(reference.linear_cross_entropy, arguments, torch.float64).items():
        assert error(got[name], wanted) <= max(2 * error(baseline[name], wanted), 5e-3), name


def test_sure_model_keeps_its_small_gradients():
    weight = torch.eye(32, dtype=torch.bfloat16, device=DEVICE)
    target = torch.arange(32, device=DEVICE)
    arguments = {
        "x": 12 * weight + randn(32, 32, dtype=torch.bfloat16),
        "weight": weight,
        "target": target,
    }
    got = evaluate(fused.linear_cross_entropy, arguments)
    for name, wanted in evaluate(reference.linear_cross_entropy, arguments, torch.float64).items():
        assert_close(got[name], wanted, 1e-2)


@pytest.mark.parametrize(
    ("tokens", "scale"),
    [(4, 16.0), pytest.param(16384, 65536.0, marks=[pytest.mark.gpu, pytest.mark.huge])],
)
def test_fp16_gradients_survive_under_a_loss_scale(tokens, scale):
    arguments = {
        "x": randn(tokens, 16, dtype=torch.float16),
        "weight": randn(50304, 16, dtype=torch.float16, scale=0.02),
        "target": targets(100, tokens),
    }

    def scaled(function, **inputs):
        return function(**inputs) * scale

    got, baseline = [evaluate(functools.partial(scaled, f), arguments) for f in LINEAR[:2]]
    exact = evaluate(functools.partial(scaled, LINEAR[1]), arguments, torch.float32)
    # The rows that are never a target get only the small probabilities.
    for name, rows in [("d_x", slice(None)), ("d_weight", slice(100, -1))]:
        wanted = exact[name][rows]
        assert error(got[name][rows], wanted) <= min(2 * error(baseline[name][rows], wanted), 0.01)


def test_weight_gradient_stays_fp32_however_many_chunks(monkeypatch):
    arguments = {
        "x": randn(1024, 16),
        "weight": randn(64, 16, scale=0.3),
        "target": targets(64, 1024),
    }
    function = torch.autocast(DEVICE, torch.bfloat16)(fused.linear_cross_entropy)
    monkeypatch.setattr(chunked, "MIN_CHUNKS", 1)
    whole = evaluate(function, arguments)["d_weight"]
    monkeypatch.setattr(chunked, "MIN_CHUNKS", 8)
    pieces = evaluate(function, arguments)["d_weight"]
    assert pieces.dtype == torch.float32
    assert_close(pieces, whole)


@pytest.mark.parametrize(
    ("x_wanted", "weight_wanted", "enabled", "matmuls"),
    [(True, True, True, 2), (True, False, True, 1), (False, True, True, 1), (True, True, False, 0)],
)
def test_only_wanted_gradients_are_computed(monkeypatch, x_wanted, weight_wanted, enabled, matmuls):
    calls, real = [], chunked.matmul_accumulate
    monkeypatch.setattr(chunked, "matmul_accumulate", lambda *a, **k: calls.append(real(*a, **k)))
    x, weight = randn(6, 16).requires_grad_(x_wanted), randn(11, 16).requires_grad_(weight_wanted)
    with torch.set_grad_enabled(enabled):
        fused.linear_cross_entropy(x, weight, targets(11, 6))
    assert len(calls) == matmuls


def test_row_kernels_serve_bf16_on_other_gpus(monkeypatch):
    monkeypatch.setattr(chunked, "is_hopper", lambda device: False)
    monkeypatch.setattr(chunked, "exp_logits", None)
    x, weight = (
        randn(150, 16, dtype=torch.bfloat16),
        randn(301, 16, dtype=torch.bfloat16, scale=0.5),
    )
    assert_as_accurate(
        *LINEAR, {"x": x, "weight": weight, "target": targets(301, 150)}, torch.bfloat16
    )


def test_unaligned_operands_are_taken():
    x = randn(40, 17, dtype=torch.bfloat16)[:, 1:]
    weight = randn(16, 128, dtype=torch.bfloat16, scale=0.5).T
    assert_as_accurate(
        *LINEAR, {"x": x, "weight": weight, "target": targets(128, 40)}, torch.bfloat16
    )


@given(st.integers(129, 10**6), st.integers(1, 2**20))
def test_a_chunk_is_a_part_of_the_rows_and_fits_the_buffer(rows, row_bytes):
    size = chunked.chunk_rows(rows, row_bytes)
    assert 0 < size < rows
    assert size * row_bytes <= chunked.BUFFER_BYTES


@given(st.integers(0, 10**6), st.integers(1, 2**20))
def test_a_composite_takes_modest_logits_whole_and_others_within_the_buffer(rows, row_bytes):
    size = chunked.chunk_rows(rows, row_bytes, is_composite=True)
    assert size * row_bytes <= chunked.BUFFER_BYTES
    assert (size >= rows) == (rows * row_bytes <= chunked.MODEST_BYTES)


both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@both_paths
def test_mixture_with_nothing_to_copy_is_the_cross_entropy(backend, dtype):
    arguments = mixture_inputs(dtype, 3, 16, 11)
    nothing = torch.full_like(arguments.pop("other"), -math.inf)
    got = evaluate(backend.mixture_loss, arguments | {"other": nothing})
    plain = evaluate(backend.linear_cross_entropy, arguments | {"reduction": "sum"})
    assert not got["d_other"].any()
    for name, wanted in plain.items():
        assert_close(got[name], wanted)


@both_paths
@pytest.mark.parametrize("unread", [5.0, math.inf, math.nan])
def test_mixture_does_not_read_other_at_an_ignored_target(backend, dtype, unread):
    arguments = mixture_inputs(dtype, 3, 16, 11)
    wanted = evaluate(backend.mixture_loss, arguments)
    arguments["other"][0, 0] = unread
    for name, got in evaluate(backend.mixture_loss, arguments).items():
        assert torch.equal(got, wanted[name]), name
    assert wanted["d_other"][0, 0] == 0


@both_paths
@pytest.mark.parametrize(("name", "bad"), [("target", 11), ("target", -1), ("other", math.nan)])
def test_mixture_gives_nan_for_a_target_out_of_range_or_a_nan(backend, dtype, name, bad):
    arguments = mixture_inputs(dtype, 3, 16, 11)
    arguments[name][1, 1] = bad
    assert backend.mixture_loss(**arguments).isnan()


@both_paths
def test_mixture_is_exact_where_only_copying_finds_the_target(dtype):
    arguments = mixture_inputs(dtype, 20, 16, 300)
    arguments["x"][1] *= 30
    got, baseline = (evaluate(backend.mixture_loss, arguments) for backend in (fused, eager))
    for name, wanted in evaluate(reference.mixture_loss, arguments, torch.float64).items():
        assert error(got[name], wanted) <= max(2 * error(baseline[name], wanted), 5e-3), name


@both_paths
def test_mixture_is_the_same_in_several_chunks_and_without_gradients(dtype, monkeypatch):
    arguments = mixture_inputs(dtype, 75, 16, 11)
    whole = evaluate(fused.mixture_loss, arguments)
    monkeypatch.setattr(chunked, "MODEST_BYTES", 1)
    for name, got in evaluate(fused.mixture_loss, arguments).items():
        assert_close(got, whole[name], 1e-3)
    monkeypatch.setattr(chunked, "matmul_accumulate", None)
    arguments["weight"].requires_grad_()
    with torch.no_grad():
        assert_close(fused.mixture_loss(**arguments), whole["output 0"])


def test_mixture_refuses_an_other_that_would_broadcast(backend):
    arguments = mixture_inputs(torch.float32, 3, 16, 11)
    with pytest.raises(ValueError, match=r"other must have shape \[2, 3\]"):
        backend.mixture_loss(**arguments | {"other": arguments["other"][0]})


@pytest.mark.parametrize("op", ["cross_entropy", "linear_cross_entropy"])
def test_mixture_is_built_around_a_plugins_loss(op, monkeypatch):
    def doubled(*inputs, **options):
        return 2 * getattr(eager, op)(*inputs, **options)

    monkeypatch.setattr(PLUGINS, "plugins", {})
    register_backend("doubled", **{op: doubled})
    ops, arguments = select(loss="doubled"), mixture_inputs(torch.float32, 8, 16, 11)
    *inputs, other = arguments.values()
    p = (-2 * eager.linear_cross_entropy(*inputs, reduction="none")).exp()
    wanted = -(p + other.exp()).log()[arguments["target"] != -100].sum()
    assert_close(ops.mixture_loss(**arguments), wanted)
    if DEVICE == "cpu" or machine.has_fp8():
        assert_close(ops.fp8_loss(**arguments, sites=fp8_sites("fp8_loss")), wanted, 5e-2)
