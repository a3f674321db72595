"""Layers that mix information along time, a file each. Importing them registers them."""

from . import attention, recurrence

__all__ = ["attention", "recurrence"]
