"""The sizes and the layers of a language model."""

import math
from dataclasses import dataclass, field
from typing import Any

from .rope import check_scaling

LLAMA_MIXERS = ("llama", "llama_window")
LARGEST_HEAD = 256
MINIMUM = {
    "width": 1,
    "layers": 1,
    "mlp_width": 1,
    "pooled_every": 0,
    "pooled_chunk": 1,
    "pooled_window": 1,
    "pooled_recency": 0,
    "pooled_head_dim": 1,
    "pooled_local": 1,
    "pooled_top": 0,
    "dropout": 0,
    "attention_window": 1,
    "attention_scale": 0,
    "pointer_reach": 0,
    "query_heads": 0,
    "kv_heads": 0,
    "norm_eps": 0,
}


@dataclass
class ModelConfig:
    """The defaults build `architecture=gated`."""

    width: int  # of the residual stream
    layers: int  # blocks, each a mixer and an MLP
    mlp_width: int  # the MLP's hidden size
    pooled_every: int  # pooled heads in every n-th block; 0 turns them off
    pooled_chunk: int = 64  # tokens per pooled chunk
    pooled_window: int = 128  # chunks that a token can see
    pooled_recency: float = 0.1  # a score's fall per chunk of age in the first head; less in others
    pooled_head_dim: int = 64  # of every kind of head; must divide the width; at most 256
    dropout: float = 0.0  # on the embedding, and on what each layer adds to the residual stream
    residual_in_fp32: bool = False  # also under bf16 autocast, which is slower
    mixers: list[str] = field(default_factory=lambda: ["recurrence"])  # repeated over the blocks
    mixer_options: dict[str, Any] = field(default_factory=dict)  # NAME.KEY, for a plugin's mixer
    attention_window: int = 256  # tokens that the mixers `window` and `llama_window` see
    attention_scale: float = 1.0  # multiplies the scores of `attention`, `window` and `llama`
    pooled_kind: str = "index"  # index: the heads choose tokens by chunk means; means: read those
    pooled_local: int = 256  # index: the last tokens, which a query always reads
    pooled_top: int = 4  # index: the chunks that a query chooses
    embedding_norm: bool = True  # an RMS norm on the embedding
    zero_init: bool = True  # start output projections at 0, and input projections at 1/√width
    # start the final norm's gains at 1 and -1 in turn, so that the first loss is that of guessing
    signed_norm: bool = True
    mlps: list[str] = field(default_factory=lambda: ["swiglu"])  # repeated over the blocks
    mlp_options: dict[str, Any] = field(default_factory=dict)  # NAME.KEY, for a plugin's MLP
    pointer_reach: int = 2048  # tokens that the copy pointer can see; 0 turns it off
    pointer_rope: bool = True  # on some of the pointer's channels, so that it can tell distance
    output_gate: str = "sigmoid"  # of the recurrence: sigmoid, which is doubled, or silu
    # in tokens, of the recurrence's fastest and slowest channel at the start of training
    time_constants: list[float] = field(default_factory=lambda: [1.3, 32.0])
    state_shift: bool = True  # the recurrence's output takes in a share of the state before a token
    token_shift: bool = False  # before the first mixer, add a share of the token before
    query_heads: int = 0  # llama: by default as many as fill the width
    kv_heads: int = 0  # llama: heads of keys and values, for grouped queries; by default as many
    rope_theta: float = 10000.0  # llama: the base of RoPE's periods
    # llama: rope_type (linear, llama3 or yarn) and its keys, as in transformers
    rope_scaling: dict[str, Any] = field(default_factory=dict)
    qkv_bias: bool = False  # llama: biases on the queries, keys and values, as in Qwen2
    out_bias: bool = False  # llama: a bias on the attention's output
    qk_norm: bool = False  # llama: an RMS norm on each head's query and key, as in Qwen3
    norm_eps: float = 1e-6  # of the RMS norms that have a gain
    tied_head: bool = True  # the embedding also serves as the language model's head

    def __post_init__(self) -> None:
        for name, least in MINIMUM.items():
            value = getattr(self, name)
            if value < least:
                raise ValueError(f"model.{name} must be at least {least}, got {value}")
        if not self.dropout < 1:
            raise ValueError(f"model.dropout must be less than 1, got {self.dropout}")
        if self.pooled_kind not in ("means", "index"):
            raise ValueError(f"model.pooled_kind must be means or index, got {self.pooled_kind!r}")
        self._check_recurrence()
        _check_layers("mixer", self.mixers, self.mixer_options)
        _check_layers("mlp", self.mlps, self.mlp_options)
        self._check_heads()
        self._check_llama()

    def head_counts(self) -> tuple[int, int]:
        """The mixer `llama`'s heads of queries, and its heads of keys and values."""
        queries = self.query_heads or self.width // self.pooled_head_dim
        return queries, self.kv_heads or queries

    def pooled_blocks(self) -> list[int]:
        """The blocks with pooled heads, counted from 1."""
        if not self.pooled_every:
            return []
        numbers = list(range(self.pooled_every, self.layers + 1, self.pooled_every))
        ends_the_model = len(numbers) > 1 and numbers[-1] == self.layers
        if ends_the_model and self.pooled_kind == "index" and self.pooled_every > 2:
            numbers[-1] -= 1  # a block after the last heads can use what they have found
        return numbers

    def _check_recurrence(self) -> None:
        if self.output_gate not in ("sigmoid", "silu"):
            raise ValueError(f"model.output_gate must be sigmoid or silu, got {self.output_gate!r}")
        given = self.time_constants
        if len(given) != 2 or not all(1 < each < math.inf for each in given):
            raise ValueError(f"model.time_constants must be two numbers above 1, got {given}")

    def _check_heads(self) -> None:
        head_dim = self.pooled_head_dim
        has_rope = "attention" in self.mixers or "window" in self.mixers
        has_llama = any(name in LLAMA_MIXERS for name in self.mixers)
        fills_width = self.pooled_every or has_rope or (has_llama and not self.query_heads)
        if head_dim > LARGEST_HEAD:
            wanted = f"be at most {LARGEST_HEAD}"
        elif fills_width and self.width % head_dim:
            wanted = f"divide model.width ({self.width})"
        elif (has_rope or has_llama) and head_dim % 2:
            wanted = "be even, for RoPE"
        else:
            return
        raise ValueError(f"model.pooled_head_dim must {wanted}, got {head_dim}")

    def _check_llama(self) -> None:
        queries, shared = self.head_counts()
        if self.kv_heads and queries % shared:
            raise ValueError(f"model.kv_heads must divide the {queries} query heads, got {shared}")
        if not 1 < self.rope_theta < math.inf:
            raise ValueError(f"model.rope_theta must be above 1, got {self.rope_theta}")
        check_scaling(self.rope_scaling)


def _check_layers(kind: str, names: list[str], options: dict[str, Any]) -> None:
    if isinstance(names, str) or not names:
        raise ValueError(f"model.{kind}s must be a list of one or more names, got {names!r}")
    for name, own in options.items():
        if not isinstance(own, dict):
            raise ValueError(f"model.{kind}_options.{name} must hold the keys of a plugin's {kind}")
