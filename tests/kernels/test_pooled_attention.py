import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import reference
from cases import chance, packed_heads
from comparison import DEVICE, FLOOR, assert_close, error, evaluate, randn
from gatefuse.kernels import eager, fused
from gatefuse.kernels.fused._pooled_attention import buckets, chunks, ops, top_k
from gatefuse.kernels.tokens import document_bounds

SMALL = {"chunk_size": 4, "local": 6, "top": 2, "window": 5}


def choose(backend, q, k, resets=None, **options):
    return backend.choose_chunks(q, k, document_bounds(resets, q)[0], **options)


def assert_chooses_as_the_loop(backend, q, k, resets, **options):
    choices = choose(backend, q, k, resets, **options).cpu()
    for index, (_, starts) in reference.chosen_chunks(q, k, resets, **options).items():
        assert choices[index].tolist() == starts + [-1] * (choices.shape[3] - len(starts)), index


def tied_inputs(batch, length, heads, head_dim, chunk_size):
    """Chunk means are integers, so scores are exact and often equal.

    A GPU divides exactly only by a power of 2, so other chunk sizes get no ties there.
    """
    if DEVICE == "cuda" and chunk_size.bit_count() > 1:
        return randn(2, batch, length, heads, head_dim)
    q, k = torch.randint(-2, 3, (2, batch, length, heads, head_dim)).float().to(DEVICE)
    return q / 16, k * chunk_size


def test_sees_each_token_of_the_window_and_the_latest_tied_chunks_once(backend):
    """With equal scores and one-hot values, the output is the attention weights."""
    zeros, one_hot = torch.zeros(1, 24, 1, 24, device=DEVICE), torch.eye(24, device=DEVICE)
    resets = torch.arange(24, device=DEVICE)[None] == 1
    y = backend.pooled_attention(zeros, zeros, one_hot[None, :, None], resets=resets, **SMALL)
    # Token 20 has the window 15 to 20, and chooses the chunks that start at 9 and 13.
    assert_close(y[0, 20, 0], one_hot[9:21].mean(0))
    assert_close(y[0, 6, 0], one_hot[1:7].mean(0))
    assert_close(y[0, 7, 0], one_hot[1:8].mean(0))


def test_finds_a_key_far_back_only_while_its_chunk_is_a_candidate(backend):
    q, k, v = torch.zeros(3, 1, 40, 1, 4, device=DEVICE)
    q[:], k[:, 5], v[:, 5] = 4.0, 4.0, 1.0
    found = backend.pooled_attention(q, k, v, **SMALL)[0, :, 0, 0] > 0.99
    # Its chunk starts at 4: it is a candidate from token 10, for 5 chunks.
    assert found.nonzero()[:, 0].tolist() == list(range(5, 30))


def test_no_output_depends_on_a_later_token_or_another_document(backend):
    arguments = packed_heads(torch.float32, 1, 45, 1, 8, documents=[(0, 11)])
    resets, options = arguments.pop("resets"), SMALL | {"local": 2}
    packed = evaluate(
        lambda **a: backend.pooled_attention(**a, resets=resets, **options)[:, 11:38], arguments
    )
    piece = {name: x[:, 11:38] for name, x in arguments.items()}
    alone = evaluate(backend.pooled_attention, piece | options)
    assert_close(packed["output 0"], alone["output 0"])
    for name in ("d_q", "d_k", "d_v"):
        assert_close(packed[name], F.pad(alone[name], (0, 0, 0, 0, 11, 7)))


@pytest.mark.parametrize("options", [{"local": 2**40}, {"local": 40, "chunk_size": 2**40}], ids=str)
def test_a_window_over_the_sequence_is_causal_attention_alone(backend, options, monkeypatch):
    for module in (top_k, buckets, chunks):
        monkeypatch.setattr(module, "launch", None)
    q, k, v = randn(3, 1, 2, 40, 8)
    got = backend.pooled_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    assert_close(got.transpose(1, 2), F.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_choosing_every_chunk_is_causal_attention(backend):
    q, k, v = randn(3, 1, 1, 8, 40).mT  # channels are not contiguous
    options = {"chunk_size": 8, "local": 8, "top": 2**40, "window": 2**40}
    got = backend.pooled_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
    assert_close(got.transpose(1, 2), F.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_ties_go_to_the_later_chunk_across_blocks_of_candidates(backend):
    options = {"chunk_size": 1, "local": 3, "top": 3, "window": 70}
    assert_chooses_as_the_loop(backend, *tied_inputs(1, 100, 1, 4, 1), None, **options)


def test_recency_favours_later_chunks_most_in_the_first_head(backend):
    q, k = randn(2, 1, 50, 2, 4)
    assert_chooses_as_the_loop(backend, q, k, None, **SMALL, recency=0.3)
    plain, recent = (choose(backend, q, k, **SMALL, recency=each) for each in (0.0, 0.3))
    first, second = (recent - plain).sum((0, 2, 3)).tolist()
    assert first > second >= 0


@pytest.mark.gpu
def test_compiled_eager_gives_the_values_and_gradients_of_the_dense_mask():
    torch.compiler.reset()
    arguments = packed_heads(torch.bfloat16, 2, 1100, 2, 64, documents=[(1, 333)])
    arguments |= {"local": 200, "top": 2, "window": 5}
    got = evaluate(torch.compile(eager.pooled_attention, fullgraph=True), arguments)
    for name, wanted in evaluate(eager.pooled_attention, arguments).items():
        assert_close(got[name], wanted, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_is_as_accurate_as_eager_on_the_same_choices(dtype):
    length = 3000 if DEVICE == "cuda" else 400
    q, k, v = randn(3, 1, length, 1, 64, dtype=dtype, scale=1.5)
    bounds = document_bounds(torch.arange(length, device=DEVICE)[None] == 37, q)
    options = {"chunk_size": 64, "local": 70, "window": 20}
    choices = fused.choose_chunks(q, k, bounds[0], top=2, **options)
    agree = choices == eager.choose_chunks(q, k, bounds[0], top=2, **options)
    assert agree.float().mean() > 0.99
    arguments = {"q": q, "k": k, "v": v, "choices": choices, "bounds": bounds, **options}
    got, baseline = (evaluate(each.attend_chunks, arguments) for each in (fused, eager))
    for name, wanted in evaluate(eager.attend_chunks, arguments, torch.float64).items():
        assert error(got[name], wanted) <= max(2 * error(baseline[name], wanted), FLOOR[dtype])


@pytest.mark.full
def test_compiles_with_dynamic_shapes(backend):
    torch.compiler.reset()
    compiled = torch.compile(
        backend.pooled_attention, dynamic=True, fullgraph=True, backend="aot_eager"
    )
    for length in (30, 41, 5):
        arguments = packed_heads(torch.float32, 2, length, 2, 4, documents=[(1, 3)]) | SMALL
        got = evaluate(compiled, arguments)
        for name, wanted in evaluate(backend.pooled_attention, arguments).items():
            assert_close(got[name], wanted)


def test_large_scores_stay_finite(backend):
    arguments = {name: randn(1, 30, 1, 8, scale=100) for name in "qkv"}
    got = evaluate(backend.pooled_attention, arguments | SMALL)
    assert all(x.isfinite().all() for x in got.values())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_query_shows_in_its_own_output_and_chooses_only_candidates(backend, bad):
    q, k, v = randn(3, 1, 30, 1, 8)
    q[0, 20] = bad
    assert set(choose(backend, q, k, **SMALL)[0, 0, 20].tolist()) <= {-1, 0, 4, 8, 12}
    y = backend.pooled_attention(q, k, v, **SMALL)
    assert y.isnan().any(3).flatten().nonzero()[:, 0].tolist() == [20]


def test_pairs_are_sorted_stably_by_chunk():
    length, options = 8500, {"chunk_size": 64, "local": 100, "window": 130}
    q, k = randn(2, 1, length, 1, 2)
    choices = choose(eager, q, k, top=2, **options)
    pairs, ends = choices.new_empty(1, 1, 2 * length), choices.new_empty(1, 1, length // 64)
    buckets.sort_pairs(choices, **options, pairs=pairs, bucket_ends=ends)
    slots = choices.flatten() // 64
    wanted = slots.argsort(stable=True)[(slots < 0).sum() :]
    assert pairs[0, 0, : len(wanted)].tolist() == wanted.tolist()
    counts = slots[wanted].bincount(minlength=length // 64)
    assert ends.flatten().tolist() == counts.cumsum(0).tolist()


def test_sizes_past_the_kernels_limits_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="head_dim must be at most 256, got 257"):
        fused.pooled_attention(*randn(3, 1, 2, 1, 257))
    monkeypatch.setattr(ops, "MAX_PAIRS", 59)
    with pytest.raises(ValueError, match=r"time \* top must be at most 59, got 30 \* 2"):
        fused.pooled_attention(*randn(3, 1, 30, 1, 4), **SMALL)


def any_problem(lengths, chunk_sizes):
    options = {
        "chunk_size": st.sampled_from(chunk_sizes),
        "local": st.integers(1, 50),
        "top": st.integers(1, 3),
        "window": st.integers(1, 12),
    }
    reset_chance = st.sampled_from([0.01, 0.0, 0.05])
    return given(lengths, st.fixed_dictionaries(options), reset_chance, st.integers(0, 1000))


def assert_matches_the_loop(length, options, reset_chance, seed):
    torch.manual_seed(seed)
    q, k = tied_inputs(2, length, 1, 3, options["chunk_size"])
    arguments = {"q": q, "k": k, "v": randn(*q.shape), "resets": chance(reset_chance, 2, length)}
    exact = evaluate(reference.pooled_attention, arguments | options, torch.float64)
    for backend in (fused, eager):
        assert_chooses_as_the_loop(backend, q, k, arguments["resets"], **options)
        for name, got in evaluate(backend.pooled_attention, arguments | options).items():
            torch.testing.assert_close(got.double(), exact[name], rtol=1e-4, atol=1e-3)


@settings(max_examples=3)
@any_problem(st.integers(40, 60), [7])
@example(1, {"chunk_size": 1, "local": 1, "top": 1, "window": 1}, 0.0, 0)
def test_any_packing_matches_the_loop(length, options, reset_chance, seed):
    assert_matches_the_loop(length, options, reset_chance, seed)


@pytest.mark.full
@settings(max_examples=30)
@any_problem(st.integers(1, 200), [2, 7, 32, 45])
def test_any_length_and_chunk_size_matches_the_loop(length, options, reset_chance, seed):
    assert_matches_the_loop(length, options, reset_chance, seed)
