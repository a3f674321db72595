"""Ablations and the op bench."""
