# @package _global_
# Recurrence, with heads that choose what to read by the means of chunks: ModelConfig's defaults.
architecture: gated
model:
  pointer_reach: ${train.seq_len} # so that the pointer never sees more than it was trained on
