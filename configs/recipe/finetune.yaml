# @package _global_
recipe: finetune
finetune:
  label_smoothing: 0.1
  token_dropout: 0.1
  adversarial: 0.2
train:
  epochs: 8
  min_steps: 200 # a small set may fill only a step or two an epoch
  validations: 20
  validation_tokens: null # the scores are on every held-out document
  final_model: best
