"""Comparing today's results with those that an earlier release recorded."""

import pytest
import torch

OF_THE_MACHINE = {
    *("versions", "commit", "dirty", "device"),
    *("tokens_per_second", "first_step_seconds", "steady_seconds"),
}
# Other CPUs than the one that recorded a run round its bf16 matmuls, such as Muon's, differently.
AS_RECORDED = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
ROUNDING = 1e-5 if AS_RECORDED else 1e-3


def assert_same_values(got, wanted, tolerance=1e-5):
    """`got` may have more keys."""
    if isinstance(wanted, dict):
        assert got.keys() >= wanted.keys() - {"perf/tokens_per_second"}  # none during a warm-up
        for key in wanted.keys() - OF_THE_MACHINE:
            if not key.startswith("perf/"):
                assert_same_values(got[key], wanted[key], tolerance)
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same_values(*pair, tolerance)
    elif isinstance(wanted, float):
        assert got == pytest.approx(wanted, tolerance, tolerance)
    else:
        assert got == wanted
