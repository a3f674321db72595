# For a corpus of about a million characters.
width: 256
layers: 6
mlp_width: 704
pooled_every: 3
dropout: 0.2
