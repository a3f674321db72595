"""The first-order scan: `ops.py` has the formulas and the host code, `kernels.py` the kernels."""

from .ops import gated_scan, linear_scan, packed_scan

__all__ = ["gated_scan", "linear_scan", "packed_scan"]
