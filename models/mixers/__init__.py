"""Layers that mix information along time, a file each."""
