"""Under each of torch's derivatives and transforms, an op is right or it raises."""

import contextlib
from unittest.mock import patch

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import reference
from cases import CASES, MAIN_CASES, function
from comparison import as_tuple, assert_close, evaluate, leaves
from gatefuse.kernels import eager, fused

EVERY_FUNCTION = [*MAIN_CASES, "linear_cross_entropy-per-token"]


def dual(f, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent


def dual_without_grad(f, x, v):
    with torch.no_grad():
        return dual(f, x, v)


def second_derivative(f, x, v):
    (first,) = torch.autograd.grad(f(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(first, x, v)[0]


def dual_through_backward(f, x, v):
    y = f(x.requires_grad_())
    with forward_ad.dual_level():
        seed = forward_ad.make_dual(torch.ones_like(y), torch.full_like(y, 2))
        return forward_ad.unpack_dual(torch.autograd.grad(y, x, seed)[0]).tangent


def batched_gradients(f, x, v):
    y = f(x.requires_grad_())
    return torch.autograd.grad(y, x, y.new_tensor([1, 2]), is_grads_batched=True)[0]


QUICK = {"jvp": lambda f, x, v: func.jvp(f, (x,), (v,))[1], "second derivative": second_derivative}
TRANSFORMS = QUICK | {
    "dual": dual,
    "dual without grad": dual_without_grad,
    "dual through backward": dual_through_backward,
    "batched gradients": batched_gradients,
    "grad": lambda f, x, v: func.grad(f)(x),
    "jvp by two backward passes": lambda f, x, v: torch.autograd.functional.jvp(f, x, v)[1],
    "jvp of grad": lambda f, x, v: func.jvp(func.grad(f), (x,), (v,))[1],
    "jvp of vmap": lambda f, x, v: func.jvp(func.vmap(f), (x[None],), (v[None],))[1],
    "linearize": lambda f, x, v: func.linearize(f, x)[1](v),
    "vmap": lambda f, x, v: func.vmap(f)(torch.stack([x, x / 2])),
    "vmap of grad": lambda f, x, v: func.vmap(func.grad(f))(torch.stack([x, x / 2])),
}
# For the oracle, whose loops read their tensors' values.
UNTRACED = {
    "vmap": lambda f: lambda xs: torch.stack([f(x) for x in xs]),
    "linearize": lambda f, x: (None, lambda v: func.jvp(f, (x,), (v,))[1]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", EVERY_FUNCTION)
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.full) for n in TRANSFORMS]
)
def test_transform_is_right_or_raises(case, name):
    arguments = CASES[case](torch.float64)
    varied = next(key for key, x in leaves(arguments).items() if getattr(x, "requires_grad", False))
    x, direction = arguments[varied].contiguous(), torch.randn_like(arguments[varied]).contiguous()

    def transformed(backend):
        def scalar(x):  # with a term of its own, so that a dropped derivative raises no error
            y = as_tuple(function(backend, case)(**arguments | {varied: x}))[0]
            return y.nan_to_num(neginf=0.0).sin().sum() + x.sin().sum()

        return TRANSFORMS[name](scalar, x.clone(), direction)

    pairs = [(fused, eager)]
    if name not in QUICK:
        pairs.append((eager, reference))
    for backend, oracle in pairs:
        try:
            got = transformed(backend)
        except RuntimeError:
            continue
        with patch.multiple(func, **UNTRACED):
            assert_close(got, transformed(oracle), 1e-6)


@pytest.mark.parametrize("case", EVERY_FUNCTION)
def test_penalty_on_any_one_gradient_is_right_or_raises(case):
    """The seed is a constant, so only what the forward pass saved leads back to the inputs."""
    arguments = leaves(CASES[case](torch.float64))
    inputs = [x for x in arguments.values() if getattr(x, "requires_grad", False)]

    def gradients(backend, of):
        y = as_tuple(function(backend, case)(**arguments))[0]
        (first,) = torch.autograd.grad(y, of, torch.ones_like(y), create_graph=True)
        return torch.autograd.grad(first.square().sum() + sum(x.sum() for x in inputs), inputs)

    for x in inputs:
        with contextlib.suppress(RuntimeError):
            torch.testing.assert_close(gradients(fused, x), gradients(eager, x), equal_nan=True)


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, marks=() if case == "mean_pool" else pytest.mark.full)
        for backend in (eager, fused)
        for case in MAIN_CASES
    ],
)
def test_compiles_with_dynamic_shapes(backend, case):
    torch.compiler.reset()
    arguments, op = CASES[case](torch.float32), function(backend, case)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    got = evaluate(compiled, arguments)
    for name, wanted in evaluate(op, arguments).items():
        assert_close(got[name], wanted, 1e-5)
