"""The training loop, with its optimisers, devices, timing and logs."""
