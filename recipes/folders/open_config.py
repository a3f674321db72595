"""Between the `config.json` of a Llama, Mistral or Qwen model and our `ModelConfig`."""

import copy
import importlib.util
import json
from pathlib import Path
from typing import Any

from ...models import ModelConfig
from ...models.config import LLAMA_MIXERS
from ..base.errors import UserError, reason
from ..base.formats import Record

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Keys that would change what a model computes, each with the values that we implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "auto_map": ({},),  # remote code
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "per_layer_config": ({},),
}
MIXERS = {"full_attention": "llama", "sliding_attention": "llama_window"}  # by `layer_types`
NEUTRAL_ROPE_KEYS = {"partial_rotary_factor": 1, "truncate": True}


def read(path: Path) -> Record:
    """Without the path at which it was saved, since an export may be published."""
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read {path}: {reason(error)}") from None
    config.pop("_name_or_path", None)
    return config


def is_foreign(config: Record) -> bool:
    return "format_version" not in config and config.get("model_type", "gatefuse") != "gatefuse"


def sizes_of(config: Record, name: str) -> tuple[ModelConfig, int, int]:
    """With the size of its vocabulary and its context. Refuses what we would compute otherwise."""
    _require_implemented(config, name)
    if not importlib.util.find_spec("transformers"):
        raise UserError(f"{name} is an open model, which needs: pip install transformers")
    import transformers

    try:
        # transformers knows each family's defaults, and the older names of its keys.
        known = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        known.standardize_rope_params()  # again, as its models do: a top-level key may then win
        return _translated(known), int(known.vocab_size), int(known.max_position_embeddings)
    except Exception as error:  # its checks raise nothing narrower
        raise UserError(f"cannot load {name}: {reason(error)}") from None


def _require_implemented(config: Record, name: str) -> None:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in CLASSES:
        raise UserError(
            f"{name} has model_type {family!r}, and the open models that gatefuse reads are "
            f"{', '.join(CLASSES)}"
        )
    if config.get("quantization_config") or config.get("quantization"):
        raise UserError(f"{name} is quantised (quantization_config): give the original model")
    implemented = IMPLEMENTED | {"architectures": ([CLASSES[family]],)}
    if family == "mistral":  # with these, transformers loads it as another family
        implemented["layer_types"] = ()
    for key, values in implemented.items():
        if config.get(key) is not None and config[key] not in values:
            raise UserError(f"{name} has {key}={config[key]!r}, which gatefuse does not implement")


def _translated(known: Any) -> ModelConfig:
    family, layers = known.model_type, known.num_hidden_layers
    window = None if family == "llama" else known.sliding_window
    if family in ("qwen2", "qwen3"):
        if others := set(known.layer_types) - MIXERS.keys():
            raise ValueError(f"layer_types has {min(others)}, which gatefuse does not implement")
        mixers = [MIXERS[kind] for kind in known.layer_types]
    else:
        mixers = ["llama_window" if window else "llama"]
    if "llama_window" in mixers and not window:
        raise ValueError("layer_types has sliding_attention, and there is no sliding_window")
    has_biases = family in ("llama", "qwen3") and known.attention_bias
    heads = known.num_attention_heads
    return ModelConfig(
        width=known.hidden_size,
        layers=layers,
        mlp_width=known.intermediate_size,
        pooled_every=0,
        pooled_head_dim=getattr(known, "head_dim", None) or known.hidden_size // heads,
        mixers=mixers if len(set(mixers)) > 1 else mixers[:1],
        attention_window=window or ModelConfig.attention_window,
        embedding_norm=False,
        zero_init=False,
        pointer_reach=0,
        query_heads=heads,
        kv_heads=known.num_key_value_heads,
        rope_theta=float(known.rope_parameters["rope_theta"]),
        rope_scaling=_scaling_of(known.rope_parameters),
        qkv_bias=has_biases or family == "qwen2",
        out_bias=has_biases,
        qk_norm=family == "qwen3",
        norm_eps=float(known.rms_norm_eps),
        tied_head=bool(known.tie_word_embeddings),
    )


def _scaling_of(parameters: Record) -> Record:
    scaling = {
        key: value
        for key, value in parameters.items()
        if key not in ("rope_theta", "type") and value not in (None, NEUTRAL_ROPE_KEYS.get(key))
    }
    return {} if scaling == {"rope_type": "default"} else scaling


def standard_config(sizes: ModelConfig, vocab_size: int, seq_len: int) -> Record | None:
    """For a model trained here: that of the first family that has its layers, if one does."""
    is_standard = (
        set(sizes.mixers) <= set(LLAMA_MIXERS)
        and set(sizes.mlps) == {"swiglu"}
        and sizes.attention_scale == 1
        and not (sizes.pooled_blocks() or sizes.pointer_reach or sizes.embedding_norm)
    )
    own = _family_keys(sizes) if is_standard else None
    if own is None:
        return None
    query_heads, kv_heads = sizes.head_counts()
    return {
        "architectures": [CLASSES[own["model_type"]]],
        **own,
        "vocab_size": vocab_size,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp_width,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": query_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": sizes.pooled_head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": seq_len,
        "rms_norm_eps": sizes.norm_eps,
        "rope_theta": sizes.rope_theta,  # the older names, which every reader knows
        "rope_scaling": sizes.rope_scaling or None,
        "tie_word_embeddings": sizes.tied_head,
        "dtype": "float32",
    }


def _family_keys(sizes: ModelConfig) -> Record | None:
    kinds = {mixer: kind for kind, mixer in MIXERS.items()}
    layer_types = [kinds[sizes.mixers[index % len(sizes.mixers)]] for index in range(sizes.layers)]
    window = sizes.attention_window if "sliding_attention" in layer_types else None
    windows = {
        "layer_types": layer_types,
        "use_sliding_window": bool(window),
        "sliding_window": window,
    }
    # Only Qwen2 has one without the other, and transformers would replace our tokenizer by Qwen's.
    if sizes.qkv_bias != sizes.out_bias:
        return None
    if sizes.qk_norm:
        return {"model_type": "qwen3", "attention_bias": sizes.qkv_bias, **windows}
    if not window and sizes.width % sizes.head_counts()[0] == 0:  # which LlamaConfig demands
        return {"model_type": "llama", "attention_bias": sizes.qkv_bias}
    if len(set(layer_types)) == 1 and not sizes.qkv_bias:
        return {"model_type": "mistral", "sliding_window": window}
    return None
