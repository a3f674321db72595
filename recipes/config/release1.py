"""What release 1 knew and its run folders do not say."""

from dataclasses import asdict
from typing import Any

from ...models.config import ModelConfig
from ..base import machine
from .arguments import literal


def _model(width: int, layers: int, mlp_width: int, every: int, **more: Any) -> dict[str, Any]:
    return {"width": width, "layers": layers, "mlp_width": mlp_width, "pooled_every": every, **more}


# What each option set. `configs/` may move on; a command that names one still resumes its run.
OPTIONS: dict[str, dict[str, Any]] = {
    "model=tiny": _model(32, 2, 64, 2, pooled_head_dim=16, pooled_window=4),
    "model=char": _model(384, 3, 1024, 3, dropout=0.2),
    "model=mini": _model(384, 6, 1024, 3),
    "model=small": _model(768, 12, 2048, 4),
    "model=medium": _model(1024, 24, 2816, 4),
    "optimizer=adamw": {"name": "adamw"},
    "optimizer=adamw_char": {"name": "adamw", "beta2": 0.99, "clip": 0.25},
    "optimizer=muon": {"name": "muon", "lr": 6e-3},
    "data=fineweb_edu": {"max_tokens": 200_000_000, "valid_fraction": 0.005},
}


def typed_for_the_machine(stored: dict[str, Any]) -> list[str]:
    """The overrides that a run must have had: its values that no `auto` would have given."""
    gpu, backend = stored["trainer.accelerator"] == "gpu", stored["kernels.default"]
    usual = {key: backend for key in stored if key.startswith("kernels.")} | {
        "kernels.default": "fused" if gpu else "eager",
        "precision": "bf16" if gpu else "fp32",
        "train.micro_batch_size": None,
        "trainer.strategy": "auto",
        "trainer.devices": 1 if stored["trainer.num_nodes"] == 1 else stored["trainer.devices"],
        "cache_dir": str(machine.default_cache_dir()),
    }
    return [f"{key}={literal(stored[key])}" for key, value in usual.items() if stored[key] != value]


def without_later_defaults(model: ModelConfig) -> dict[str, Any]:
    """`model` as release 1 wrote it, and any later key that is not at its default."""
    values, defaults = asdict(model), asdict(ModelConfig(64, 1, 1, 0))
    known = list(values)[: list(values).index("mixers")]
    return {key: value for key, value in values.items() if key in known or value != defaults[key]}
