recipe: pretrain
experiment: cpu
kernels:
  default: eager
  scan: eager
  swiglu: eager
  loss: eager
  softmax: eager
  pool: eager
  norm: eager
compile: false
cuda_graphs: false
activation_checkpointing: false
profile: false
precision: fp32
model:
  width: 32
  layers: 2
  mlp_width: 64
  pooled_every: 2
  pooled_chunk: 16
  pooled_window: 4
  pooled_recency: 0.0
  pooled_head_dim: 16
  dropout: 0.0
  residual_in_fp32: false
data:
  source: files
  train: texts.jsonl
  valid: null
  valid_fraction: 0.05
  text_column: text
  label_column: null
  max_tokens: null
  encoding: null
  separator: null
  header: true
  quoting: true
  name: null
  subset: null
  revision: null
  train_split: train
  valid_split: null
  document_start: null
tokenizer:
  kind: bytes
  vocab_size: 8192
  name: null
optimizer:
  name: adamw
  lr: 0.001
  beta1: 0.9
  beta2: 0.95
  momentum: 0.95
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup_fraction: 0.1
  decay_fraction: 0.2
  final_lr_fraction: 0.1
train:
  steps: 16
  seq_len: 128
  batch_size: 2
  micro_batch_size: null
  log_every: 1
  validate_every: 8
  checkpoint_every: 8
  keep_checkpoints: 2
  validation_tokens: 512
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
wandb:
  mode: disabled
  project: gatefuse
  entity: null
  group: null
finetune:
  head_only: false
generate:
  max_new_tokens: 128
  temperature: 0.8
  top_k: null
  top_p: null
  batch_size: 64
evaluate:
  max_tokens: null
  max_position: null
predict:
  input: null
  output: null
ablate:
  recipe: pretrain
  arms: null
  per_op: false
  timing_steps: 40
bench:
  ops: null
  compiled: null
  rounds: 5
dashboard:
  results: runs
seed: 0
run_dir: adamw
cache_dir: cache
checkpoint: null
prompt: null
prompt_file: null
