# @package _global_
# Character-level Tiny Shakespeare with its usual split. Give the file as data.train.
defaults:
  - override /model: char_deep
  - override /data: files
  - override /tokenizer: bytes
  - override /optimizer: tuned_char

experiment: shakespeare
cuda_graphs: true
data:
  valid_fraction: 0.1
train:
  steps: 1500
  seq_len: 256
  batch_size: 64
  log_every: 25
  validate_every: 100
  checkpoint_every: 500
  validation_tokens: null
