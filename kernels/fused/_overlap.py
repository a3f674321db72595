"""Lets a kernel start while the one before it runs: Hopper's programmatic dependent launch.

A decoding step is a chain of kernels so short that starting each costs as much as running it.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from ._launch import INTERPRETED, is_hopper

MODE = 1  # the next kernel starts before this one waits (1), or after (2); 0 turns it off


def overlap_options(device: torch.device, is_wanted: bool = True) -> dict[str, Any]:
    """For the launch of a kernel that calls `wait_for_inputs`."""
    if MODE and is_wanted and is_hopper(device) and not INTERPRETED:
        return {"OVERLAP": MODE, "launch_pdl": True}
    return {"OVERLAP": 0}


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Before this, a kernel may write nothing, and read only what no running kernel writes."""
    if OVERLAP == 1:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
    if OVERLAP == 2:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
