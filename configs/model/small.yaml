width: 768
layers: 12
mlp_width: 2048
pooled_every: 6
