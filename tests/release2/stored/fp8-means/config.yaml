recipe: pretrain
experiment: cpu
architecture: means
plugins: []
kernels:
  default: eager
  scan: fused
  swiglu: fused
  loss: fused
  softmax: eager
  pool: eager
  norm: fused
  optimizer: eager
compile: false
cuda_graphs: false
activation_checkpointing: false
profile: false
precision: fp8
model:
  width: 16
  layers: 1
  mlp_width: 16
  pooled_every: 1
  pooled_chunk: 4
  pooled_window: 4
  pooled_recency: 0.0
  pooled_head_dim: 8
  dropout: 0.0
  residual_in_fp32: false
  mixers:
  - window
  mixer_options: {}
  attention_window: 256
  attention_scale: 1.0
  pooled_kind: means
  pooled_local: 6
  pooled_top: 2
  embedding_norm: false
  zero_init: false
data:
  source: files
  train: texts.jsonl
  valid: null
  valid_fraction: 0.05
  text_column: text
  label_column: null
  label_separator: null
  pair_column: null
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
  dtype: null
  boundary_id: null
  sources: {}
tokenizer:
  kind: bytes
  vocab_size: 8192
  name: null
optimizer:
  name: tuned
  lr: 0.006
  matrix_lr_scale: 3.33
  vector_lr_scale: 1.67
  beta1: 0.8
  beta2: 0.99
  momentum: 0.9
  weight_decay: 0.05
  clip: 1.0
  schedule: wsd
  warmup_fraction: 0.01
  decay_fraction: 0.7
  final_lr_fraction: 0.02
train:
  steps: 8
  tokens: null
  epochs: null
  seconds: null
  min_steps: null
  seq_len: 32
  batch_size: 2
  micro_batch_size: null
  log_every: 1
  validate_every: 8
  validations: null
  checkpoint_every: 8
  keep_checkpoints: 2
  keep_best: false
  final_model: last
  keep_every: null
  validation_tokens: 64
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
  task: classify
  head_only: false
  label_smoothing: 0.0
  token_dropout: 0.0
  adversarial: 0.0
prepare:
  recipe: pretrain
generate:
  max_new_tokens: 128
  temperature: 0.8
  top_k: null
  top_p: null
  batch_size: 64
evaluate:
  max_tokens: null
  max_position: null
  tasks: null
  num_fewshot: null
  limit: null
predict:
  input: null
  output: null
ablate:
  recipe: pretrain
  arms: null
  per_op: false
  timing_steps: 40
  baseline: null
bench:
  ops: null
  compiled: null
  rounds: 5
compare:
  runs: null
dashboard:
  results: runs
seed: 0
run_dir: fp8-means
cache_dir: cache
checkpoint: null
prompt: null
prompt_file: null
