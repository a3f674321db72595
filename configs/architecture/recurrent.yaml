# @package _global_
# Recurrence alone.
architecture: recurrent
model:
  pooled_every: 0
