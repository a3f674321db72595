# @package _global_
# Recurrence alone.
architecture: recurrent
model:
  pooled_every: 0
  embedding_norm: true
  zero_init: true
