# For a small corpus that is read many times.
defaults:
  - tuned
  - _self_

weight_decay: 0.3
