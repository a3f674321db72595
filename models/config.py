"""The sizes of a language model."""

from dataclasses import asdict, dataclass


@dataclass
class ModelConfig:
    width: int
    layers: int
    mlp_width: int
    pooled_every: int  # pooled heads in every n-th block; 0 turns them off
    pooled_chunk: int = 16  # tokens per pooled chunk
    pooled_window: int = 64  # chunks that a token can see
    pooled_recency: float = 0.0  # a score's fall per chunk of age in the first head; less in others
    pooled_head_dim: int = 64  # must divide the width; at most 256
    dropout: float = 0.0  # on the embedding, and on what each layer adds to the residual stream
    residual_in_fp32: bool = False  # also under bf16 autocast, which is slower

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            least = (
                0
                if name in ("pooled_every", "pooled_recency", "dropout", "residual_in_fp32")
                else 1
            )
            if value < least:
                raise ValueError(f"model.{name} must be at least {least}, got {value}")
        if not self.dropout < 1:
            raise ValueError(f"model.dropout must be less than 1, got {self.dropout}")
        if self.pooled_head_dim > 256:
            raise ValueError(
                f"model.pooled_head_dim must be at most 256, got {self.pooled_head_dim}"
            )
        if self.pooled_every and self.width % self.pooled_head_dim:
            raise ValueError(
                f"model.pooled_head_dim must divide model.width ({self.width}), "
                f"got {self.pooled_head_dim}"
            )
