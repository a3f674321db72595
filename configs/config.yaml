# Later entries win, and the command line wins over all of them.
defaults:
  - gatefuse_settings # recipes/config/settings.py
  - kernels: auto
  - model: tiny
  - architecture: gated
  - data: stdlib
  - tokenizer: bytes
  - optimizer: adamw
  - _self_
  - experiment: cpu # the entry point chooses `quick` where there is a GPU
  - recipe: pretrain
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: "" # by default `run_dir`, or a new folder under runs/
