"""The kernels that decode a token at a time give what the others give on the whole text."""

import pytest
import torch

from comparison import DEVICE, FLOOR, assert_close, error, randn
from gatefuse.kernels import eager, fused

OPTIONS = {
    "usual": {"chunk_size": 4, "local": 5, "top": 2, "window": 3},
    "chunks beyond the near tokens": {"chunk_size": 6, "local": 2, "top": 3, "window": 9},
    "recency": {"chunk_size": 1, "local": 1, "top": 3, "window": 8, "recency": 2.0},
    "no chunks": {"chunk_size": 3, "local": 7, "top": 0, "window": 1},
}


def last_steps(backend, packed, shift, resets, steps, **options):
    batch, length = resets.shape
    done = length - steps
    _, k, v = eager.qk_norm(packed, shift, resets, False)
    position = done - (torch.arange(done, device=DEVICE) * resets[:, :done]).amax(1)
    counts = torch.stack([position, torch.full_like(position, done)], dim=1)
    cache = [packed[:, done - 1, 1].clone(), k.clone(), v.clone()]
    cache[1][:, done:] = cache[2][:, done:] = 9
    outputs = []
    for step in (slice(t, t + 1) for t in range(done, length)):
        state = (counts, *cache)
        y, counts = backend.pooled_step(packed[:, step], shift, resets[:, step], state, **options)
        outputs.append(y)
    assert counts[:, 1].tolist() == batch * [length]
    return torch.cat(outputs, dim=1)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=list(OPTIONS))
def test_steps_give_the_last_outputs_of_the_whole_text(backend, options):
    packed, shift = randn(2, 31, 3, 2, 10), torch.rand(20, device=DEVICE)
    resets = torch.zeros(2, 31, dtype=torch.bool, device=DEVICE)
    resets[0, 3] = resets[1, 28] = True
    heads = eager.qk_norm(packed, shift, resets, False)
    wanted = eager.pooled_attention(*heads, resets=resets, **options)[:, -5:]
    assert_close(last_steps(backend, packed, shift, resets, 5, **options), wanted)


def test_a_tie_goes_to_the_later_chunk_in_bf16_with_chunks_wider_than_a_block(backend):
    options = {"chunk_size": 130, "local": 140, "top": 2, "window": 4}
    packed, shift = randn(1, 830, 3, 1, 64, dtype=torch.bfloat16), torch.zeros(64, device=DEVICE)
    packed[:, :, 1] = packed[:, :1, 1].sign()
    resets = torch.zeros(1, 830, dtype=torch.bool, device=DEVICE)
    heads = eager.qk_norm(packed.double(), shift, resets, False)
    got = last_steps(backend, packed, shift, resets, 1, **options)
    assert got.dtype == torch.bfloat16
    assert_close(got, eager.pooled_attention(*heads, **options)[:, -1:], 2 * FLOOR[got.dtype])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width", "hidden"), [(1, 37, 2100), (2, 2100, 19), (0, 8, 8)])
def test_mlp_on_few_rows_is_as_close_to_float64_as_eager(dtype, rows, width, hidden):
    sizes = (rows, 1, width), (2 * hidden, width), (hidden, width)
    x, up, down = (randn(*size, dtype=dtype, scale=0.3) for size in sizes)
    with torch.no_grad():
        exact = eager.swiglu_mlp(x.double(), up.double(), down.double().T)
        got, baseline = (each.swiglu_mlp(x, up, down.T) for each in (fused, eager))
    assert got.dtype == dtype
    assert error(got, exact) <= max(2 * error(baseline, exact), FLOOR[dtype])
