"""Chat: sequences of whole conversations, scored on the assistant's answers alone.

A source of plain text in a mixture is learned and scored whole, as in pretraining.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from ..base.errors import UserError
from ..base.formats import Record
from ..base.terminal import say
from ..config.settings import DataSettings
from ..config.task import TaskSpec
from ..data.corpus import Corpus, Split
from ..data.mixture import Data, corpora_of
from ..data.tokens.markers import CHAT, ROLES
from ..data.tokens.tokenizer import Tokenizer
from .next_token import NextToken
from .packing import Documents, PackedBatches, PackedRows
from .task import IGNORED, Batches, Rows, Scorer, Task


@dataclass(frozen=True)
class Chat(Task):
    name = "chat"
    packs_unanswered: bool = False  # as the runs do that split their data by position

    @classmethod
    def of(cls, data: Data, settings: DataSettings) -> Self:
        if all(corpus.task != cls.name for corpus in corpora_of(data)):
            raise UserError(f"{data.name} has only plain text: add a source of conversations")
        return cls(TaskSpec(cls.name), packs_unanswered=settings.split == "position")

    def batches(self, corpus: Corpus, seq_len: int, batch_size: int, seed: int) -> Batches:
        if corpus.task != self.name:
            return NextToken().batches(corpus, seq_len, batch_size, seed)
        documents = Conversations(corpus.train, seq_len, corpus.tokenizer, self.packs_unanswered)
        if len(documents.unanswered) == corpus.train.documents:
            raise UserError(
                f"no conversation of {corpus.name} reaches an answer within {seq_len:,} tokens: "
                "raise train.seq_len"
            )
        return PackedBatches(documents, batch_size, seed)

    def held_out(self, corpus: Corpus, seq_len: int, max_tokens: int | None) -> Rows:
        if corpus.task != self.name:
            return NextToken().held_out(corpus, seq_len, max_tokens)
        documents = Conversations(corpus.valid, seq_len, corpus.tokenizer, self.packs_unanswered)
        return PackedRows(documents, max_tokens)

    def note_omissions(self, validation: list[Any], batches: list[Any]) -> None:
        packed = (PackedRows, PackedBatches)
        splits: list[Any] = [
            each.documents for each in validation + batches if type(each) in packed
        ]
        if cut := sum(documents.cut for documents in splits):
            unanswered = sum(len(documents.unanswered) for documents in splits)
            say(
                f"Cut to their first {splits[0].seq_len:,} tokens (train.seq_len): {cut:,} "
                f"conversations, of which {unanswered:,} keep no answer and teach nothing"
            )

    def count(self, objective: Scorer, batch: Tensor) -> dict[Any, Any]:
        nats = objective.losses(batch, "none").cpu().double().sum()
        return {"nats": float(nats), "targets": int((batch[:, 1] != IGNORED).sum())}

    def scores(self, counts: Counter[Any], rows: Rows) -> Record:
        return {"val_loss": counts["nats"] / counts["targets"] if counts["targets"] else None}


class Conversations(Documents):
    """Those that are cut before any answer to learn are `unanswered`, and fill no sequence."""

    def __init__(
        self, split: Split, seq_len: int, tokenizer: Tokenizer, packs_unanswered: bool
    ) -> None:
        super().__init__(split, seq_len, self._example)
        self.markers = [tokenizer.id_of(name) for name in CHAT]
        self.assistant = tokenizer.id_of(ROLES["assistant"])
        may_be_cut = self.whole_lengths > seq_len
        may_be_cut[-1:] = True  # by `data.max_tokens`
        self.cut, self.unanswered = 0, []
        for number in np.flatnonzero(may_be_cut).tolist():
            tokens, targets = self._planes(self.tokens(number))
            self.cut += len(tokens) > seq_len
            if (targets[:seq_len] == IGNORED).all():
                self.unanswered.append(number)
        self.is_packed[self.unanswered] = packs_unanswered

    def _example(self, _: int, tokens: np.ndarray) -> np.ndarray:
        return self._planes(tokens)[:, : self.seq_len]

    def _planes(self, stored: np.ndarray) -> np.ndarray:
        """A token has a target if the last marker so far opens an answer to learn.

        An answer that is context only is stored with its marker twice, and the model reads one.
        """
        is_opening = stored == self.assistant
        is_repeated = is_opening & np.append(is_opening[1:], False)
        opens_answer = is_opening & ~np.append(False, is_repeated[:-1])
        tokens, opens_answer = stored[~is_repeated], opens_answer[~is_repeated]
        marker_places = np.where(np.isin(tokens, self.markers), np.arange(len(tokens)), 0)
        is_answer = opens_answer[np.maximum.accumulate(marker_places)]
        return np.stack([tokens, np.where(is_answer, np.append(tokens[1:], IGNORED), IGNORED)])
