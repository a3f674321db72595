# @package _global_
recipe: finetune
train:
  epochs: 8
  min_steps: 200 # a small set may fill only a step or two an epoch
  validations: 20
  validation_tokens: null # the scores are on every held-out document
  final_model: best
