import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from cases import chance
from comparison import DEVICE, assert_close, evaluate, randn
from gatefuse.kernels import fused
from gatefuse.kernels.fused import _softmax


def test_causal_log_softmax_has_no_gradient_at_masked_places(backend):
    x = randn(4, 4).requires_grad_()
    kept = torch.ones(4, 4, device=DEVICE).tril()
    y = backend.log_softmax(x, causal=True)
    y.backward(kept)
    assert (y[kept == 0] == -math.inf).all()
    assert not x.grad[kept == 0].any()
    assert x.grad[1:, 0].all()


@pytest.mark.parametrize(("name", "fill"), [("softmax", 0.0), ("log_softmax", -math.inf)])
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_row_masked_whole_gives_no_nan(backend, name, fill, kind):
    mask = torch.tensor([[True], [False]], device=DEVICE)
    mask = mask if kind == "bool" else torch.where(mask, 0.0, -math.inf)
    got = evaluate(getattr(backend, name), {"x": randn(2, 5), "mask": mask})
    assert (got["output 0"][1] == fill).all()
    assert not got["d_x"][1].any()
    assert not any(x.isnan().any() for x in got.values())


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_nan_shows_where_it_is_kept_and_only_there(backend, name):
    x = randn(3, 3)
    x[0, 2] = x[2, 0] = math.nan
    y = getattr(backend, name)(x, causal=True)
    assert not y[:2].isnan().any()
    assert y[2].isnan().all()


def test_dtype_sets_the_precision_of_the_result(backend):
    x = randn(4, 30, dtype=torch.bfloat16)
    y = backend.log_softmax(x, dtype=torch.float32)
    assert y.dtype == torch.float32
    assert_close(y, reference.log_softmax(x.double()))


def test_long_row_may_open_with_a_masked_block():
    x, mask = randn(1, 40003), torch.arange(40003, device=DEVICE) > 35000
    assert_close(fused.softmax(x, mask=mask), reference.softmax(x.double(), mask=mask))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("width", [20001, 2**17 + 5])
@pytest.mark.parametrize("fast_memory", [False, True])
def test_long_rows_match_the_formula_in_each_gpus_blocks(name, width, fast_memory, monkeypatch):
    monkeypatch.setattr(_softmax, "has_fast_memory", lambda device: fast_memory)
    inputs = {"x": randn(1, width, scale=2)}
    got = evaluate(getattr(fused, name), inputs)
    for key, wanted in evaluate(getattr(reference, name), inputs, torch.float64).items():
        assert_close(got[key], wanted)


@given(st.data(), st.lists(st.integers(1, 5), min_size=2, max_size=4), st.booleans())
def test_any_axis_layout_and_mask_matches_the_formula(data, shape, causal):
    order = data.draw(st.permutations(range(len(shape))))
    x = randn(*shape).permute(order)
    mask = chance(0.7, *[data.draw(st.sampled_from([1, size])) for size in x.shape])
    arguments = {
        "x": x,
        "dim": data.draw(st.integers(-x.ndim, x.ndim - 1)),
        "mask": mask,
        "causal": causal,
    }
    got = evaluate(fused.softmax, arguments)
    for name, wanted in evaluate(reference.softmax, arguments).items():
        torch.testing.assert_close(got[name], wanted)
