"""The sizes and the layers of a language model. The defaults build release 1's model."""

from dataclasses import dataclass, field
from typing import Any

BUILT_IN_MIXERS = ("recurrence", "attention", "window")
POSITIVE = "width layers mlp_width pooled_chunk pooled_window pooled_local pooled_head_dim"
POSITIVE += " attention_window"
NOT_NEGATIVE = "pooled_every pooled_top pooled_recency attention_scale dropout"


@dataclass
class ModelConfig:
    width: int  # of the residual stream
    layers: int  # blocks, each a mixer and an MLP
    mlp_width: int  # the MLP's hidden size
    pooled_every: int  # pooled heads in every n-th block; 0 turns them off
    pooled_chunk: int = 16  # tokens per pooled chunk
    pooled_window: int = 64  # chunks that a token can see
    pooled_recency: float = 0.0  # a score's fall per chunk of age in the first head; less in others
    pooled_head_dim: int = 64  # of every kind of head; must divide the width; at most 256
    dropout: float = 0.0  # on the embedding, and on what each layer adds to the residual stream
    residual_in_fp32: bool = False  # also under bf16 autocast, which is slower
    mixers: list[str] = field(default_factory=lambda: ["recurrence"])  # repeated over the blocks
    mixer_options: dict[str, Any] = field(default_factory=dict)  # NAME.KEY, for a plugin's mixer
    attention_window: int = 256  # tokens that the mixer `window` sees
    attention_scale: float = 1.0  # multiplies the scores of `attention` and `window`
    pooled_kind: str = "means"  # the heads read chunks' means, or with `index` choose by them
    pooled_local: int = 256  # index: the last tokens, which a query always reads
    pooled_top: int = 4  # index: the chunks that a query chooses
    embedding_norm: bool = False  # an RMS norm on the embedding
    zero_init: bool = False  # start output projections at 0, and input projections at 1/√width

    def __post_init__(self) -> None:
        for least, names in ((1, POSITIVE), (0, NOT_NEGATIVE)):
            for name in names.split():
                if (value := getattr(self, name)) < least:
                    raise ValueError(f"model.{name} must be at least {least}, got {value}")
        if not self.dropout < 1:
            raise ValueError(f"model.dropout must be less than 1, got {self.dropout}")
        if isinstance(self.mixers, str) or not self.mixers:
            raise ValueError(
                f"model.mixers must be a list of one or more names, got {self.mixers!r}"
            )
        for name, options in self.mixer_options.items():
            if not isinstance(options, dict) or (options and name in BUILT_IN_MIXERS):
                raise ValueError(
                    f"model.mixer_options.{name} must hold the keys of a plugin's mixer"
                )
        if self.pooled_kind not in ("means", "index"):
            raise ValueError(f"model.pooled_kind must be means or index, got {self.pooled_kind!r}")
        self._check_heads()

    def pooled_blocks(self) -> list[int]:
        """The blocks with pooled heads, counted from 1."""
        every = self.pooled_every
        numbers = list(range(every, self.layers + 1, every)) if every else []
        if self.pooled_kind == "index" and every > 2 and numbers[1:][-1:] == [self.layers]:
            numbers[-1] -= 1  # a block after the last heads can use what they have found
        return numbers

    def _check_heads(self) -> None:
        head_dim, rope = self.pooled_head_dim, bool({"attention", "window"} & set(self.mixers))
        for wanted, holds in {
            "be at most 256": head_dim <= 256,
            f"divide model.width ({self.width})": not (self.pooled_every or rope)
            or not self.width % head_dim,
            "be even, for RoPE": not rope or not head_dim % 2,
        }.items():
            if not holds:
                raise ValueError(f"model.pooled_head_dim must {wanted}, got {head_dim}")
