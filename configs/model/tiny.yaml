width: 32
layers: 2
mlp_width: 64
pooled_every: 2
pooled_head_dim: 16
