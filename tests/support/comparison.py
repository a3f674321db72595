"""How every test compares tensors: by relative norm, which an all-zero result fails."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Where eager happens to be nearly exact, fused may still round once and sum in another order.
FLOOR = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 4e-4, torch.bfloat16: 3e-3}


def error(got, wanted):
    assert got.shape == wanted.shape
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    infinite = wanted.isinf()
    assert torch.equal(got[infinite], wanted[infinite])
    gap, size = (got - wanted)[~infinite].norm(), wanted[~infinite].norm()
    return float(gap / size if size > 0 else gap)


def assert_close(got, wanted, tolerance=1e-5):
    assert error(got, wanted) <= tolerance


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (scale * torch.randn(shape)).to(DEVICE, dtype)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def leaves(arguments, dtype=None):
    """Fresh copies of the float tensors in `arguments`, with their strides, that want gradients."""
    return {
        name: value.detach().to(dtype or value.dtype).requires_grad_()
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in arguments.items()
    }


def evaluate(function, arguments, dtype=None):
    """The outputs and input gradients by name, for a grad_out exact in every dtype."""
    arguments = leaves(arguments, dtype)
    outputs = as_tuple(function(**arguments))
    generator = torch.Generator().manual_seed(1)
    grad_out = [
        (torch.randint(1, 33, y.shape, generator=generator) / 16 - 0.78125).to(y) for y in outputs
    ]
    inputs = {name: x for name, x in arguments.items() if getattr(x, "requires_grad", False)}
    gradients = torch.autograd.grad(
        outputs, list(inputs.values()), grad_out, materialize_grads=True
    )
    results = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
    return results | {f"d_{name}": g for name, g in zip(inputs, gradients, strict=True)}


def assert_as_accurate(fused, eager, reference, arguments, dtype):
    """Eager is near the float64 reference, and fused at most twice as far from it."""
    exact = evaluate(reference, arguments, torch.float64)
    got, baseline = evaluate(fused, arguments), evaluate(eager, arguments)
    for name, wanted in exact.items():
        assert got[name].dtype == baseline[name].dtype, name
        eager_error, fused_error = error(baseline[name], wanted), error(got[name], wanted)
        assert eager_error <= 30 * FLOOR[dtype], name
        assert fused_error <= max(2 * eager_error, FLOOR[dtype]), name
