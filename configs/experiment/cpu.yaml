# @package _global_
# Small enough for Triton's interpreter. A sequence spans two of the scan's tiles.
defaults:
  - override /model: tiny
  - override /tokenizer: bytes
  - override /optimizer: adamw_tiny

experiment: cpu
train:
  steps: 12
  seq_len: 128
  batch_size: 2
  log_every: 1
  validate_every: 8
  checkpoint_every: 8
  validation_tokens: 512
