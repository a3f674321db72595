# @package _global_
# Recurrence, with heads that attend to the means of chunks.
architecture: means
