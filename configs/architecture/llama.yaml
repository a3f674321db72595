# @package _global_
# Llama's own layers, so that the model exports as LlamaForCausalLM.
architecture: llama
model:
  mixers: [llama]
  pooled_every: 0
  pointer_reach: 0
  embedding_norm: false
  zero_init: false
