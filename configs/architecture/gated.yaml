# @package _global_
# Recurrence, with heads that choose what to read by the means of chunks.
architecture: gated
model:
  pooled_kind: index
  pooled_chunk: 64
  pooled_window: 128
  embedding_norm: true
  zero_init: true
