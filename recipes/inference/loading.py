"""A model folder, loaded: `gatefuse.load`."""

import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from ...kernels import Ops, select
from ...models import Classifier
from ...models.config import BUILT_IN_MIXERS
from ...models.generation import Sampling
from ...models.precision import DTYPES
from .. import tasks
from ..base.errors import UserError
from ..base.formats import Record
from ..config.plugins import require_mixers
from ..config.settings import GenerateSettings, Settings
from ..folders.model import StoredModel
from ..tasks.objective import Objective

CONTEXT = 8  # tokens of a prompt that the decoder sees; they settle spaces at the seam


class LoadedModel:
    """`model` is the torch module, and `labels` are its classes, if it is a classifier."""

    def __init__(self, folder: StoredModel, ops: Ops, device: torch.device, precision: str) -> None:
        if precision not in DTYPES:
            raise ValueError(f"precision must be one of {', '.join(DTYPES)}, got {precision!r}")
        self._folder, self.labels = folder, folder.labels
        task = tasks.stored_task(folder.labels)
        require_mixers(folder.config)
        # The meta device spares the random start, but a plugin may have unstored tensors.
        own = set(folder.config.mixers) <= set(BUILT_IN_MIXERS)
        with torch.random.fork_rng([]), torch.device("meta" if own else "cpu"):
            model = task.model(folder.config, folder.tokenizer.vocab_size, ops)
        self.model = (model.to_empty(device=device) if own else model.to(device)).eval()
        folder.load_weights(self.model, self.labels)
        self.tokenizer = folder.tokenizer.model
        self.objective = Objective(
            task, self.model, folder.tokenizer.end_of_text, DTYPES[precision]
        )

    @overload
    def generate(self, prompt: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str], **options: Any) -> list[str]: ...
    def generate(self, prompt: str | Sequence[str], **options: Any) -> str | list[str]:
        """The text that follows a prompt, or each of a list. `options` are those of `stream`."""
        if isinstance(prompt, str):
            return "".join(self.stream(prompt, **options))
        steps = self._parts(prompt, **options)
        return ["".join(parts) for parts in zip([""] * len(prompt), *steps, strict=True)]

    def stream(self, prompt: str, **options: Any) -> Iterator[str]:
        """The text that follows `prompt` as it comes, in whole characters, up to a document's end.

        The options are `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p` and `seed`.
        """
        return (part for (part,) in self._parts([prompt], **options) if part)

    def _parts(
        self,
        prompts: Sequence[str],
        *,
        max_new_tokens: int = GenerateSettings.max_new_tokens,
        temperature: float = GenerateSettings.temperature,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> Iterator[list[str]]:
        """For each step, what it adds to each prompt."""
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens must be 0 or more, got {max_new_tokens}")
        sampling, encoded = Sampling(temperature, top_k, top_p), self._encode(prompts)
        decoders = {row: DecodeStream(ids[-CONTEXT:].tolist()) for row, ids in enumerate(encoded)}
        steps = self.objective.decoder.continuations(encoded, sampling, seed)
        for tokens in itertools.islice(steps, max_new_tokens if prompts else 0):
            parts = [""] * len(prompts)
            for row, decoder in list(decoders.items()):
                if tokens[row] == self.objective.end_of_text:
                    del decoders[row]
                else:
                    parts[row] = decoder.step(self.tokenizer, tokens[row]) or ""
            if not decoders:
                return
            yield parts

    def embed(self, texts: Sequence[str]) -> Tensor:
        """`[texts, width]` on the CPU: the mean of the final hidden states of each whole text."""
        return self.objective.decoder.document_means(self._encode(texts)).cpu()

    @torch.no_grad()
    def classify(self, texts: Sequence[str]) -> list[Record]:
        """Each text's `label` and `probabilities`. A long text is cut as it was in training."""
        if not isinstance(self.model, Classifier):
            raise UserError(f"{self._folder.path} has no classifier: see recipe=finetune")
        starts = [ids[: self._folder.seq_len - 1] for ids in self._encode(texts)]
        rows = self.model.head(self.objective.decoder.document_means(starts)).softmax(-1).tolist()
        chances = [dict(zip(self.labels, row, strict=True)) for row in rows]
        return [{"label": max(p, key=p.__getitem__), "probabilities": p} for p in chances]

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"texts must be a list of strings, got {texts!r:.60}")
        return self._folder.tokenizer.encode(texts)


def load(
    folder: str | Path,
    kernels: str = "auto",
    device: str | torch.device | None = None,
    *,
    precision: str = "fp32",
) -> LoadedModel:
    """Load a model folder, a checkpoint or a run folder: by default fused, on a GPU if any."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if kernels not in ("auto", "fused", "eager"):
        raise ValueError(f"kernels must be auto, fused or eager, got {kernels!r}")
    if kernels == "auto":
        can_fuse = device.type == "cuda" and importlib.util.find_spec("triton")
        kernels = "fused" if can_fuse else "eager"
    return LoadedModel(StoredModel.open(folder), select(kernels), device, precision)


def load_for(settings: Settings, folder: StoredModel) -> LoadedModel:
    """`folder` with the kernels, the device and the precision of a command line."""
    ops = select(**settings.kernels.as_arguments())
    return LoadedModel(folder, ops, torch.device(settings.device), str(settings.precision))
