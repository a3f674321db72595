width: 2048
layers: 24
mlp_width: 5632
pooled_every: 4
