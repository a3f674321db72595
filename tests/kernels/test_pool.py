import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from cases import indices
from comparison import assert_close, evaluate, randn
from gatefuse.kernels import eager, fused


def test_empty_sequence_has_no_chunks_and_the_tail_no_gradient(backend):
    arguments = {"x": randn(1, 10, 4), "chunk_size": 4, "cu_seqlens": indices(0, 3, 3, 8)}
    got = evaluate(backend.mean_pool, arguments)
    x = arguments["x"][0]
    assert_close(got["output 0"][0], torch.stack([x[:3].mean(0), x[3:7].mean(0), x[7]]))
    assert got["d_x"][0, :8].all()
    assert not got["d_x"][0, 8:].any()


def test_segments_are_clipped_to_the_sequence(backend):
    x = randn(2, 6, 3)
    got = backend.segment_mean(x, indices([-2, 4, 9], [0, 0, 0]), indices([4, 5, 2], [-1, 0, 0]))
    assert_close(got[0, :2], torch.stack([x[0, :2].mean(0), x[0, 4:].mean(0)]))
    assert not got[0, 2].any()
    assert not got[1].any()


def test_chunk_longer_than_the_sequence_gives_its_mean(backend):
    x = randn(2, 6, 3)
    assert_close(backend.mean_pool(x, 2**40), x.mean(1, keepdim=True))


@given(st.lists(st.integers(0, 40), max_size=4), st.none() | st.integers(1, 50))
def test_any_packing_matches_the_loop(lengths, chunk_size):
    offsets = [0, *itertools.accumulate([*lengths, 0, 5])]
    arguments = {
        "x": randn(1, offsets[-1], 2, 3),
        "chunk_size": chunk_size,
        "cu_seqlens": indices(*offsets),
    }
    exact = evaluate(reference.mean_pool, arguments, torch.float64)
    for backend in (fused, eager):
        for name, got in evaluate(backend.mean_pool, arguments).items():
            assert_close(got, exact[name])
