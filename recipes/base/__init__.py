"""Errors, atomic writes, format versions, the terminal, the machine and child processes."""
