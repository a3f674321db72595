"""Language modelling: rows cut from one stream of documents, scored in nats and bits per byte."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import models
from ..base.errors import UserError
from ..base.formats import Record
from ..config.settings import EvaluateSettings
from ..data.corpus import Corpus
from ..data.shards.stream import TokenStream
from ..reporting.scores import report_positions, report_recall
from .loss_breakdown import loss_by_position, recall_by_distance
from .shuffle import LazyPermutation
from .task import IGNORED, Task

if TYPE_CHECKING:
    from torch import Tensor

    from ...kernels import Ops
    from .objective import Objective

LENGTHS = 4  # loss by position goes to this many times the trained length
MAX_LISTED_ROWS = 2**18  # shards with more are shuffled without a list of their rows
DECODED_AT_ONCE = 2**20  # tokens


class NextToken(Task):
    name, outputs = "pretrain", ("embeddings",)

    def batches(self, corpus: Corpus, seq_len: int, batch_size: int, seed: int) -> TrainingBatches:
        return TrainingBatches(corpus, seq_len, batch_size, seed)

    def held_out(self, corpus: Corpus, seq_len: int, max_tokens: int | None) -> ValidationRows:
        return ValidationRows(corpus, seq_len, max_tokens)

    def model(self, config: models.ModelConfig, vocab_size: int, ops: Ops) -> models.LanguageModel:
        return models.LanguageModel(config, vocab_size, ops=ops)

    def count(self, objective: Objective, batch: Tensor) -> dict[Any, Any]:
        losses = objective.losses(batch, "none").cpu().double()
        is_text = batch[:, 1].cpu() != objective.end_of_text
        return {"nats": float(losses.sum()), "text nats": float((losses * is_text).sum())}

    def scores(self, counts: Counter[Any], rows: ValidationRows) -> Record:
        return {
            "val_loss": counts["nats"] / rows.targets,
            "val_bits_per_byte": counts["text nats"] / math.log(2) / max(rows.size, 1),
        }

    def further_scores(
        self, scores: Record, objective: Objective, rows: list[Any], options: EvaluateSettings
    ) -> Record:
        longest = options.max_position or LENGTHS * rows[0].seq_len
        decoder, parts = objective.decoder, []
        for source in rows:
            long_rows = ValidationRows(source.corpus, longest, options.max_tokens)
            for batch in long_rows.batches(decoder.rows_per_pass(longest)):
                parts.append((batch[:, 0], batch[:, 1], decoder.losses(batch[:, 0], batch[:, 1])))
        tokens, targets, losses = map(np.concatenate, zip(*parts, strict=True))
        scored = (tokens, targets, losses, objective.end_of_text)
        return {
            "val_perplexity": math.exp(min(scores["val_loss"], 700)),
            "by_position": loss_by_position(*scored),
            "recall": recall_by_distance(*scored),
        }

    def report(self, results: Record, folder: Path) -> None:
        if "by_position" in results:
            report_positions(results["by_position"], results["seq_len"], folder)
            report_recall(results["recall"], folder)


class TrainingBatches:
    """Each epoch visits every row once, in its own order and with its own row boundaries."""

    def __init__(self, corpus: Corpus, seq_len: int, batch_size: int, seed: int) -> None:
        self.tokens = corpus.train.tokens
        self.seq_len, self.batch_size, self.seed = seq_len, batch_size, seed
        self.rows = (len(self.tokens) - 1) // seq_len
        if self.rows == 0:
            raise UserError(
                f"{corpus.name} has {len(self.tokens)} training tokens, too few for one row: "
                f"add text, or lower train.seq_len ({seq_len})"
            )
        self._order = functools.lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray | LazyPermutation, int]:
        """The order of an epoch's rows, and where the first one starts."""
        random = np.random.default_rng([self.seed, epoch])
        shift = int(random.integers(self.seq_len)) if epoch else 0
        # Text of any size keeps the listed order, on which its stored runs resume.
        if isinstance(self.tokens, TokenStream) and self.rows > MAX_LISTED_ROWS:
            return LazyPermutation(self.rows, random), shift
        return random.permutation(self.rows), shift

    def _row(self, number: int) -> np.ndarray:
        order, shift = self._order(number // self.rows)
        start = int(order[number % self.rows]) * self.seq_len + shift
        row = self.tokens[start : start + self.seq_len + 1]
        # A row past the end wraps to the start, which is a document boundary like any other.
        missing = self.seq_len + 1 - len(row)
        return np.concatenate([row, self.tokens[:missing]]) if missing else row

    def __getitem__(self, step: int) -> np.ndarray:
        numbers = range(step * self.batch_size, (step + 1) * self.batch_size)
        rows = np.stack([self._row(number) for number in numbers])
        return np.stack([rows[:, :-1], rows[:, 1:]], axis=1).astype(np.int64)

    def epochs(self, steps: int) -> float:
        return steps * self.batch_size / self.rows


class ValidationRows:
    """The first `max_tokens` targets, each once. The last row is padded with ignored targets."""

    def __init__(self, corpus: Corpus, seq_len: int, max_tokens: int | None) -> None:
        valid, self.corpus, self.seq_len = corpus.valid, corpus, seq_len
        self.targets = min(len(valid.tokens) - 1, max_tokens or len(valid.tokens))
        is_whole = self.targets == len(valid.tokens) - 1
        self.size = (is_whole and valid.text_bytes) or sum(
            corpus.tokenizer.count_bytes(self._tokens(start, DECODED_AT_ONCE))
            for start in range(0, self.targets + 1, DECODED_AT_ONCE)
        )

    def _tokens(self, start: int, count: int) -> np.ndarray:
        return self.corpus.valid.tokens[start : min(start + count, self.targets + 1)]

    def batches(self, size: int, rank: int = 0, world_size: int = 1) -> Iterator[np.ndarray]:
        span = size * self.seq_len
        for start in range(rank * span, self.targets, world_size * span):
            tokens = self._tokens(start, span + 1).astype(np.int64)
            padding = (0, -(len(tokens) - 1) % self.seq_len)
            pair = (
                np.pad(tokens[:-1], padding),
                np.pad(tokens[1:], padding, constant_values=IGNORED),
            )
            yield np.stack([each.reshape(-1, self.seq_len) for each in pair], axis=1)
