# @package _global_
# Recurrence, with heads that choose what to read by the means of chunks: ModelConfig's defaults.
architecture: gated
