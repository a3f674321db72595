# @package _global_
# The reference workload: the sizes of GPT-2 small.
defaults:
  - override /model: small
  - override /tokenizer: gpt2
  - override /optimizer: tuned

experiment: gpt2
cuda_graphs: true # or a slow host, and not the kernels, sets the pace of the faster variants
train:
  steps: 5000
  seq_len: 2048
  batch_size: 16
  log_every: 10
  validate_every: 500
  checkpoint_every: 1000
  validation_tokens: 2097152 # bytes of text, or about half a million tokens
