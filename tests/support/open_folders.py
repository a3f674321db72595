"""Small random models of each open family, as transformers saves them."""

import torch
import transformers

from gatefuse.recipes.data.tokens.tokenizer import Tokenizer

SIZES = {
    "vocab_size": 264,  # more than the tokenizer has, as in Qwen
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,  # large enough to show
    "bos_token_id": 256,
    "eos_token_id": 256,
}
CONTEXT = {"original_max_position_embeddings": 16, "factor": 4.0, "rope_theta": 50.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0, **CONTEXT}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "head_dim": 16, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 5, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 16,
        "attention_bias": True,
        "rope_parameters": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.5, **CONTEXT},
    },
}


def open_folder(path, family="llama", dtype=torch.float32, shard_size="1GB", **keys):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | keys)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.generation_config.max_new_tokens = 7
    model.to(dtype).save_pretrained(path, max_shard_size=shard_size)
    backend = Tokenizer.of_bytes().model
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(path)
    return path
