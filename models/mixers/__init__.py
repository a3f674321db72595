"""Layers that mix information along time, a file each. `registry.py` gives them their names."""
