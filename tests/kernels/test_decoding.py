"""The kernels that decode a token at a time give what the others give on the whole text."""

import math

import pytest
import torch

from comparison import DEVICE, FLOOR, assert_close, error, randn
from gatefuse.kernels import eager, fused
from gatefuse.kernels.rotary import Norm
from gatefuse.kernels.steps import OpenKVCache, PointerRing, chunk_means
from gatefuse.kernels.tokens import QK_EPS

OPTIONS = {
    "usual": {"chunk_size": 4, "local": 5, "top": 2, "window": 3},
    "chunks beyond the near tokens": {"chunk_size": 6, "local": 2, "top": 3, "window": 9},
    "recency": {"chunk_size": 1, "local": 1, "top": 3, "window": 8, "recency": 2.0},
    "chunks that steps complete": {"chunk_size": 2, "local": 1, "top": 1, "window": 2},
    "no chunks": {"chunk_size": 3, "local": 7, "top": 0, "window": 1},
}


def open_cache(k, v, resets, done, **parts):
    """Of the first `done` tokens. Its free slots hold numbers that no step may read."""
    position = done - (torch.arange(done, device=DEVICE) * resets[:, :done]).amax(1)
    counts = torch.stack([position, torch.full_like(position, done)], dim=1)
    cache = OpenKVCache(counts, k.clone(), v.clone(), None, None, None)._replace(**parts)
    cache.keys[:, done:] = cache.values[:, done:] = 9
    return cache


def steps_from(done, backend, packed, resets, cache, **options):
    steps = zip(packed[:, done:].split(1, 1), resets[:, done:].split(1, 1), strict=True)
    outputs = [backend.step_attention(*step, cache, **options) for step in steps]
    assert cache.counts[:, 1].tolist() == len(resets) * [resets.shape[1]]
    return torch.cat(outputs, dim=1)


def last_steps(backend, packed, shift, resets, steps, **options):
    done = resets.shape[1] - steps
    _, k, v = eager.qk_norm(packed, shift, resets, False)
    cache = open_cache(k, v, resets, done, last_key=packed[:, done - 1, 1].clone())
    if options["top"]:
        means = chunk_means(cache.keys, done - cache.counts[:, 0], options["chunk_size"])
        cache = cache._replace(means=means)
    own = {"scale": k.shape[3] ** -0.5, "key_shift": shift, "norms": 2 * (Norm(None, QK_EPS),)}
    return steps_from(done, backend, packed.flatten(2, 3), resets, cache, **own, **options)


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


@pytest.mark.parametrize(("length", "dim", "local"), [(9, 6, 4), (9, 16, None), (300, 64, None)])
def test_grouped_heads_with_rope_step_as_they_read_the_whole_text(backend, length, dim, local):
    packed, gains, frequencies = randn(2, length, 4, dim), randn(2, dim), randn(dim // 2, scale=0.1)
    time, resets = torch.arange(length, device=DEVICE), packed.new_zeros(2, length).bool()
    resets[1, -2] = True
    starts = (time * resets).cummax(1).values
    angles = (time - starts)[..., None] * frequencies
    q, k, v = eager.rope_norm(packed, 1, (1.25 * angles.cos(), 1.25 * angles.sin()), *gains, 0.5)
    age = time[:, None] - time
    is_seen = (age >= 0) & (age < (local or length)) & (time >= starts[..., None])
    scores = torch.einsum("bthd,bsd->bhts", q, k[:, :, 0]) * 0.2
    weights = scores.masked_fill(~is_seen[:, None], -math.inf).softmax(3)
    wanted = torch.einsum("bhts,bsd->bthd", weights, v[:, :, 0])[:, -3:]

    cache = open_cache(k, v, resets, length - 3, frequencies=frequencies)
    options = {"local": local, "norms": tuple(Norm(gain, 0.5) for gain in gains), "scale": 0.2}
    got = steps_from(length - 3, backend, packed, resets, cache, rope_scale=1.25, **options)
    assert_close(got, wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width", "columns"), [(1, 37, 300), (2, 2100, 19)])
def test_projections_of_a_step_are_their_norm_product_and_gates(
    backend, dtype, rows, width, columns
):
    x, gain, stream = randn(rows, width), randn(width), randn(rows, columns)
    weight, bias = randn(3 * columns, width, dtype=dtype, scale=width**-0.5), randn(columns)
    packed = eager.add_rms_norm(x, None, gain, 0.5)[0] @ weight.float().T
    got = backend.step_linear(x, weight[: 2 * columns], norm=Norm(gain, 0.5), swiglu=True)
    assert_close(got, eager.swiglu(packed[:, : 2 * columns]))
    got = backend.step_linear(x, weight[:columns], bias, residual=stream)
    assert_close(got, stream + x @ weight[:columns].float().T + bias)

    resets = torch.arange(rows, device=DEVICE)[:, None] == 1
    for readout in [("sigmoid", randn(columns)), ("silu", None)]:
        wanted, after = eager.packed_scan(packed[:, None], bias, stream, resets, *readout)
        got = backend.step_recurrence(x, Norm(gain, 0.5), weight, bias, stream, resets, *readout)
        assert_close(got, wanted[:, 0])
        assert_close(stream, after)


@pytest.mark.parametrize(("entries", "dim", "classes"), [(1, 16, 5), (2100, 5, 1100)])
def test_pointer_steps_and_mixes_as_eager(entries, dim, classes):
    ids = torch.randint(classes, (2, entries), device=DEVICE)
    mask = torch.where(randn(2, entries) > 1, -math.inf, 0.0)
    counter = torch.full((2,), 1111, device=DEVICE)
    ring = PointerRing(randn(2, entries, dim), ids, randn(2, 1, 3), counter, mask, counter)
    entry = *randn(2, 2, 1, dim), ids[:, -1:] // 2, torch.tensor([[False], [True]], device=DEVICE)
    logits, gate = randn(2, 1, classes + 3, scale=5)[..., :classes], randn(2, 1)

    def results(backend):
        own = PointerRing(*map(torch.clone, ring))
        scores = backend.step_pointer(*entry, own)
        return scores, backend.step_mixture(logits, gate, scores, own.ids), *own

    for got, again, wanted in zip(results(fused), results(fused), results(eager), strict=True):
        assert_close(got, wanted)
        assert torch.equal(got, again)
