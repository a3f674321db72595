width: 384
layers: 6
mlp_width: 1024
pooled_every: 4
