"""The kernels for Hopper. `tests/models/mixers` holds `flex_attention`, which serves elsewhere."""

import math

import pytest
import torch

from comparison import DEVICE, FLOOR, assert_close, evaluate, randn
from gatefuse.kernels import fused

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper"
)


def with_a_mask(q, k, v, resets, window, scale):
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    time, document = torch.arange(q.shape[1], device=DEVICE), resets.cumsum(1)
    age = time[:, None] - time
    is_seen = (age >= 0) & (age < (window or math.inf)) & (document[..., None] == document[:, None])
    scores = scale * torch.einsum("bthd,bshd->bhts", q, k)
    weights = scores.masked_fill(~is_seen[:, None], -math.inf).softmax(3)
    return torch.einsum("bhts,bshd->bthd", weights, v)


def inputs(batch, length, heads, kv_heads, dim, window, starts, dtype=torch.bfloat16):
    packed = randn(batch, length, heads + 2 * kv_heads, dim, dtype=dtype)
    q, k, v = packed.split([heads, kv_heads, kv_heads], dim=2)
    resets = torch.zeros(batch, length, dtype=torch.bool, device=DEVICE)
    resets[-1, starts] = True
    return {"q": q, "k": k, "v": v, "resets": resets, "window": window, "scale": 1.5 * dim**-0.5}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 333, 2, 1, 16, None, [70, 71]),
        (2, 130, 2, 2, 32, 5, [128], torch.float16),
        full((1, 450, 3, 1, 64, None, [0, 64, 449])),
        full((1, 640, 1, 1, 64, 300, [])),
        full((1, 387, 2, 1, 128, 300, [3])),
    ],
    ids=str,
)
def test_gives_the_values_and_gradients_of_a_dense_mask_and_repeats_its_bits(sizes):
    arguments = inputs(*sizes)
    got, again = (evaluate(fused.dense_attention, arguments) for _ in range(2))
    for name, wanted in evaluate(with_a_mask, arguments, torch.float64).items():
        assert_close(got[name], wanted, 2 * FLOOR[got[name].dtype])
        assert torch.equal(got[name], again[name])


@pytest.mark.full
def test_compiles_into_one_graph_and_takes_a_broadcast_gradient():
    arguments = inputs(1, 130, 2, 1, 16, 50, [9])

    def summed(**arguments):
        return fused.dense_attention(**arguments).sum()

    got = evaluate(torch.compile(summed, fullgraph=True, backend="aot_eager"), arguments)
    for name, wanted in evaluate(summed, arguments).items():
        assert torch.equal(got[name], wanted)
    exact = evaluate(lambda **given: with_a_mask(**given).sum(), arguments, torch.float64)
    assert_close(got["d_v"], exact["d_v"], 2 * FLOOR[torch.bfloat16])
