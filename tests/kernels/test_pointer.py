"""The copy pointer's log-sum-exps: what each token sees, and sets that are empty or far apart."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from cases import CASES, chance, indices, pointer_inputs
from comparison import DEVICE, assert_close, evaluate, leaves, randn
from gatefuse.kernels import eager, fused
from gatefuse.kernels.fused import _pointer_indices


def test_equal_scores_count_the_visible_and_the_matching_keys(backend):
    text = indices([7, 8, 7, 8, 7, 8, 7, 8, 9])
    resets = indices([0, 0, 0, 0, 0, 0, 1, 0]).bool()
    zeros = torch.zeros(1, 8, 4, device=DEVICE)
    over_all, over_matching = backend.pointer_logsumexp(
        zeros, zeros, text[:, :-1], text[:, 1:], resets=resets, reach=4
    )
    assert over_all.exp().round().tolist() == [[0, 1, 2, 3, 4, 4, 0, 1]]
    assert over_matching.exp().round().tolist() == [[0, 0, 1, 1, 2, 2, 0, 0]]


@pytest.mark.parametrize("cut", [1, 64, 101])
def test_no_later_token_moves_it(backend, cut):
    first = pointer_inputs(torch.bfloat16, 1, 150, 16, documents=[(0, 20), (0, 120)])
    second = pointer_inputs(torch.bfloat16, 1, 150, 16, documents=[(0, cut), (0, 110)])
    second["k"][:, -1] = math.nan
    changed = {name: torch.cat([first[name][:, :cut], second[name][:, cut:]], 1) for name in first}
    results = (backend.pointer_logsumexp(**each, reach=70) for each in (first, changed))
    for wanted, got in zip(*results, strict=True):
        assert torch.equal(got[:, :cut], wanted[:, :cut])
        assert not torch.equal(got[:, cut:], wanted[:, cut:])


def test_the_matching_sums_of_all_targets_add_up_to_the_whole(backend):
    arguments = pointer_inputs(torch.float32, 1, 70, 8, classes=3, documents=[(0, 9)])
    parts = []
    for token in range(3):
        arguments["targets"] = torch.full_like(arguments["tokens"], token)
        over_all, over_matching = backend.pointer_logsumexp(**arguments, reach=40)
        parts.append(over_matching)
    assert_close(torch.stack(parts).logsumexp(0), over_all)


@pytest.mark.parametrize("incoming", [1.0, math.inf, math.nan])
def test_an_empty_set_takes_no_gradient(backend, incoming):
    arguments = leaves(pointer_inputs(torch.float32, 1, 40, 8, classes=30, documents=[(0, 9)]))
    inputs = (arguments["q"], arguments["k"])
    results = backend.pointer_logsumexp(**arguments)
    assert all(result.isneginf().any() for result in results)

    def gradients(where_empty):
        d_results = [torch.where(result.isneginf(), where_empty, 1.0) for result in results]
        return torch.autograd.grad(results, inputs, d_results, retain_graph=True)

    for got, wanted in zip(gradients(incoming), gradients(0.0), strict=True):
        assert torch.equal(got, wanted)


def test_a_match_far_below_the_best_key_keeps_its_value_and_its_gradient(backend):
    arguments = pointer_inputs(torch.float32, 1, 80, 16, classes=20)
    arguments["q"] = randn(1, 80, 16, scale=60)
    wanted = evaluate(reference.pointer_logsumexp, arguments, torch.float64)
    gaps = wanted["output 0"] - wanted["output 1"]
    assert gaps[gaps.isfinite()].max() > 110  # where fp32's exp gives 0
    got = evaluate(backend.pointer_logsumexp, arguments)
    for name in wanted:
        assert_close(got[name], wanted[name], 1e-4)


@pytest.mark.parametrize("reach", [1, 31, 63, 64, 65, 127, 128, 2**70])
def test_reach_is_exact_at_the_edges_of_tiles(backend, reach):
    """Zero keys weigh all places alike, so one place too many shows in the counts."""
    arguments = pointer_inputs(torch.bfloat16, 1, 257, 16, documents=[(0, 192)])
    arguments |= {"k": torch.zeros_like(arguments["k"]), "reach": reach}
    wanted = evaluate(reference.pointer_logsumexp, arguments, torch.float64)
    got = evaluate(backend.pointer_logsumexp, arguments)
    assert_close(got["output 0"], wanted["output 0"])
    assert_close(got["output 1"], wanted["output 1"])
    assert_close(got["d_k"], wanted["d_k"], 4e-3)


@pytest.mark.parametrize(
    ("reach", "frequency"), [(1, 0.3), (40, 0.02), (64, 0.005), (None, 0.005), (None, 0.3)]
)
def test_documents_are_found_however_many_steps_the_search_takes(monkeypatch, reach, frequency):
    monkeypatch.setattr(_pointer_indices, "SPAN", 16)
    arguments = pointer_inputs(torch.bfloat16, 2, 257, 16)
    resets = chance(frequency, 257, 2).T
    resets[0, [63, 192]] = True
    arguments |= {"k": torch.zeros_like(arguments["k"]), "resets": resets, "reach": reach}
    got, wanted = (evaluate(backend.pointer_logsumexp, arguments) for backend in (fused, eager))
    for name, tolerance in {"output 0": 1e-5, "output 1": 1e-5, "d_k": 5e-3}.items():
        assert_close(got[name], wanted[name], tolerance)


@given(st.integers(1, 3), st.integers(1, 140), st.none() | st.integers(1, 150), st.floats(0, 0.2))
def test_any_length_reach_and_documents_match_the_reference(batch, length, reach, frequency):
    arguments = pointer_inputs(torch.float32, batch, length, 16)
    arguments |= {"resets": chance(frequency, batch, length), "reach": reach}
    got = evaluate(fused.pointer_logsumexp, arguments)
    for name, wanted in evaluate(reference.pointer_logsumexp, arguments, torch.float64).items():
        assert_close(got[name], wanted)


def test_norm_gives_its_scalars_gradients_that_the_optimiser_can_load_as_vectors():
    got = evaluate(fused.pointer_norm, CASES["pointer_norm-odd"](torch.float32))
    assert got["d_log_scale"].data_ptr() % 16 == got["d_gate_bias"].data_ptr() % 16 == 0


def test_fused_refuses_more_channels_than_a_program_holds():
    with pytest.raises(ValueError, match="at most 256 channels, got 257"):
        fused.pointer_logsumexp(**pointer_inputs(torch.float32, 1, 2, 257))
