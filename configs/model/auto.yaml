# @package _global_
# The size that suits the budget, the data and the GPU; see recipes/training/rules.py.
model:
  width: auto
  layers: auto
  mlp_width: auto
  pooled_every: auto
train:
  max_epochs: 4 # past about this many, repeated text teaches much less than new text
