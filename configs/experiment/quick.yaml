# @package _global_
# A first run on a GPU.
defaults:
  - override /model: mini
  - override /tokenizer: bpe
  - override /optimizer: tuned

experiment: quick
cuda_graphs: true # at this size, launches would take longer than the kernels
train:
  steps: 600
  seq_len: 1024
  batch_size: 16
  log_every: 10
  validate_every: 200
  checkpoint_every: 200
  validation_tokens: 1048576 # bytes of text, or about a quarter of a million tokens
