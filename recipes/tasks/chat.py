"""Chat: rows of whole conversations, scored on the assistant's answers alone."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import models
from ..base.errors import UserError
from ..base.formats import Record
from ..base.terminal import say
from ..data.corpus import Corpus
from ..data.tokens.markers import CHAT, ROLES
from ..data.tokens.token_files import Split
from .packing import Documents, PackedBatches, PackedRows
from .task import IGNORED, Task

if TYPE_CHECKING:
    from torch import Tensor

    from ...kernels import Ops
    from .objective import Objective


class Chat(Task):
    name, outputs = "chat", ("embeddings",)

    def batches(self, corpus: Corpus, seq_len: int, batch_size: int, seed: int) -> PackedBatches:
        documents = _conversations(corpus, corpus.train, seq_len)
        if _unanswered(documents) == len(documents.lengths):
            raise UserError(
                f"no conversation of {corpus.name} reaches an answer within {seq_len:,} tokens: "
                "raise train.seq_len"
            )
        return PackedBatches(documents, batch_size, seed)

    def held_out(self, corpus: Corpus, seq_len: int, max_tokens: int | None) -> PackedRows:
        return PackedRows(_conversations(corpus, corpus.valid, seq_len), max_tokens)

    def note_omissions(self, validation: list[PackedRows], batches: list[PackedBatches]) -> None:
        splits = [each.documents for each in validation + batches]
        if cut := sum(documents.cut for documents in splits):
            say(
                f"Cut to their first {splits[0].seq_len:,} tokens (train.seq_len): {cut:,} "
                f"conversations, of which {sum(map(_unanswered, splits)):,} keep no answer"
            )

    def model(self, config: models.ModelConfig, vocab_size: int, ops: Ops) -> models.LanguageModel:
        return models.LanguageModel(config, vocab_size, ops=ops)

    def count(self, objective: Objective, batch: Tensor) -> dict[Any, Any]:
        nats = objective.losses(batch, "none").cpu().double().sum()
        return {"nats": float(nats), "targets": int((batch[:, 1] != IGNORED).sum())}

    def scores(self, counts: Counter[Any], rows: PackedRows) -> Record:
        return {"val_loss": counts["nats"] / counts["targets"] if counts["targets"] else None}


def _conversations(corpus: Corpus, split: Split, seq_len: int) -> Documents:
    markers = [corpus.tokenizer.id_of(name) for name in CHAT]
    assistant = corpus.tokenizer.id_of(ROLES["assistant"])

    def example(_: int, tokens: np.ndarray) -> np.ndarray:
        """A token has a target if the last marker so far is the assistant's."""
        tokens = tokens[: seq_len + 1]
        last_marker = np.maximum.accumulate(np.arange(len(tokens)) * np.isin(tokens, markers))
        targets = np.where(tokens[last_marker] == assistant, np.r_[tokens[1:], IGNORED], IGNORED)
        return np.stack([tokens, targets])[:, :seq_len]

    return Documents(split, seq_len, example)


def _unanswered(documents: Documents) -> int:
    cut = np.flatnonzero(documents.whole_lengths > documents.seq_len).tolist()
    return sum((documents.example(n, documents.tokens(n))[1] == IGNORED).all() for n in cut)
