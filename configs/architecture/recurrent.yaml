# @package _global_
# Recurrence alone.
architecture: recurrent
model:
  pooled_every: 0
  pointer_reach: ${train.seq_len}
  time_constants: [1.3, 256.0] # no other layer reaches far back
