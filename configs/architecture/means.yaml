# @package _global_
# Recurrence, with heads that attend to the means of chunks.
architecture: means
model:
  pooled_kind: means
  pooled_chunk: 16
  pooled_window: 64
  embedding_norm: false
  zero_init: false
  signed_norm: false
  pointer_reach: 0
  pooled_recency: 0.0
  output_gate: silu
  time_constants: [2.0, 256.0]
  state_shift: false
