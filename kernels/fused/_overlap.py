"""Lets a kernel start while the one before it runs: Hopper's programmatic dependent launch.

A decoding step is a chain of kernels so short that starting each costs as much as running it.
This saves a quarter of a step of `small`.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ._launch import INTERPRETED, is_hopper


def overlap_options(device: torch.device, is_wanted: bool = True) -> dict[str, Any]:
    """For the launch of a kernel that calls `wait_for_inputs`."""
    if is_wanted and is_hopper(device) and not INTERPRETED:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Before this, a kernel may write nothing, and read only what no running kernel writes."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
