"""The model folder: `config.json`, `model.safetensors` and `tokenizer.json`. It holds no code."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...models.config import ModelConfig
from ..base import atomic
from ..base.errors import UserError, reason
from ..base.formats import VERSIONS, read_json
from ..config.settings import Settings, TokenizerSettings
from ..data.tokenizer import Tokenizer

if TYPE_CHECKING:  # reading a folder's sizes and tokenizer needs no torch
    from ...models import LanguageModel


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: ModelConfig
    tokenizer: Tokenizer
    seq_len: int  # of the rows that it was trained on
    labels: list[str]  # of its classifier; empty for a language model

    @classmethod
    def open(cls, folder: str | Path) -> "ModelFolder":
        """`folder` is a model folder, or a run folder that holds one."""
        given = Path(folder).expanduser()
        path = given if (given / "config.json").exists() else given / "model"
        if not (path / "config.json").exists():
            raise UserError(f"{given} is neither a model folder nor the folder of a finished run")
        stored = read_json(path / "config.json", "model")
        try:
            config = ModelConfig(**stored["model"])
            seq_len, labels = int(stored["seq_len"]), list(map(str, stored["labels"]))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{path / 'config.json'} is damaged: {reason(error)}") from None
        return cls(path, config, Tokenizer.from_file(path / "tokenizer.json"), seq_len, labels)

    def digest(self) -> str:
        with (self.path / "model.safetensors").open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def load_weights(self, model: "LanguageModel", labels: list[str]) -> None:
        """`labels` are those of `model`. Unless they are this folder's, it keeps its own head."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        file = self.path / "model.safetensors"
        try:
            weights = load_file(file)
            if labels != self.labels:
                weights.pop("head.weight", None)
                weights |= {"head.weight": model.get_parameter("head.weight")} if labels else {}
            model.load_state_dict(weights)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {reason(error)}") from None
        except RuntimeError:
            raise UserError(
                f"{file} does not fit the config.json and tokenizer beside it"
            ) from None

    def save(self, model: "LanguageModel") -> None:
        from safetensors.torch import save

        config = {
            "format_version": VERSIONS["model"],
            "model_type": "gatefuse",
            "vocab_size": self.tokenizer.vocab_size,
            "eos_token_id": self.tokenizer.end_of_text,
            "seq_len": self.seq_len,
            "labels": self.labels,
            "model": asdict(self.config),
        }
        with atomic.replacing(self.path) as draft:
            draft.mkdir()
            (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
            (draft / "tokenizer.json").write_text(self.tokenizer.to_json(), "utf-8")
            (draft / "model.safetensors").write_bytes(save(model.state_dict(), {"format": "pt"}))


def with_checkpoint(settings: Settings) -> Settings:
    """`settings` with the model and the tokenizer that training from `checkpoint` will have."""
    if not (settings.checkpoint and settings.training_recipe):
        return settings
    start = ModelFolder.open(settings.checkpoint)
    tokenizer = TokenizerSettings("pretrained", name=str(start.path / "tokenizer.json"))
    return replace(
        settings,
        model=replace(start.config, dropout=settings.model.dropout),
        tokenizer=TokenizerSettings("bytes") if start.tokenizer.is_bytes else tokenizer,
    )
