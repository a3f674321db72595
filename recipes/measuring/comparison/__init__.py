"""Finished runs side by side: groups of seeds, their ranking, and its report."""
