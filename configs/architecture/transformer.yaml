# @package _global_
# The baseline to beat: two sliding windows for each block of full attention.
architecture: transformer
model:
  mixers: [window, window, attention]
  attention_window: 128
  attention_scale: 1.5
  token_shift: true
  pooled_every: 0
  pointer_reach: ${train.seq_len}
