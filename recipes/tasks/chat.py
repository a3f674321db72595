"""Chat: sequences of whole conversations, scored on the assistant's answers alone."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from ..base.errors import UserError
from ..base.formats import Record
from ..base.terminal import say
from ..data.corpus import Corpus, Split
from ..data.tokens.markers import CHAT, ROLES
from .packing import Documents, PackedBatches, PackedRows, PackedTask
from .task import IGNORED, Scorer


class Chat(PackedTask):
    name = "chat"

    def documents(self, corpus: Corpus, split: Split, seq_len: int) -> Documents:
        markers = [corpus.tokenizer.id_of(name) for name in CHAT]
        assistant = corpus.tokenizer.id_of(ROLES["assistant"])

        def example(_: int, tokens: np.ndarray) -> np.ndarray:
            """A token has a target if the last marker so far is the assistant's."""
            tokens = tokens[: seq_len + 1]
            marker_places = np.where(np.isin(tokens, markers), np.arange(len(tokens)), 0)
            is_answer = tokens[np.maximum.accumulate(marker_places)] == assistant
            targets = np.where(is_answer, np.append(tokens[1:], IGNORED), IGNORED)
            return np.stack([tokens, targets])[:, :seq_len]

        documents = Documents(split, seq_len, example)
        if split is corpus.train and _unanswered(documents) == split.documents:
            raise UserError(
                f"no conversation of {corpus.name} reaches an answer within {seq_len:,} tokens: "
                "raise train.seq_len"
            )
        return documents

    def note_omissions(self, validation: list[PackedRows], batches: list[PackedBatches]) -> None:
        splits = [each.documents for each in validation + batches]
        if cut := sum(documents.cut for documents in splits):
            say(
                f"Cut to their first {splits[0].seq_len:,} tokens (train.seq_len): {cut:,} "
                f"conversations, of which {sum(map(_unanswered, splits)):,} keep no answer"
            )

    def count(self, objective: Scorer, batch: Tensor) -> dict[Any, Any]:
        nats = objective.losses(batch, "none").cpu().double().sum()
        return {"nats": float(nats), "targets": int((batch[:, 1] != IGNORED).sum())}

    def scores(self, counts: Counter[Any], rows: PackedRows) -> Record:
        return {"val_loss": counts["nats"] / counts["targets"] if counts["targets"] else None}


def _unanswered(documents: Documents) -> int:
    cut = np.flatnonzero(documents.whole_lengths > documents.seq_len).tolist()
    return sum((documents.example(n, documents.tokens(n))[1] == IGNORED).all() for n in cut)
