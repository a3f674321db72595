"""Says what of the user's data is not used as it stands."""

from collections.abc import Mapping

from ..data.corpus import Corpus
from ..data.labelled import LabelledBatches, LabelledRows
from .terminal import say, warn

NAMED = 20


def note_skipped(skipped: Mapping[str, int]) -> None:
    if skipped:
        say("Skipped " + ", ".join(f"{kind}: {count:,}" for kind, count in skipped.items()))


def note_omissions(corpus: Corpus, *rows: object) -> None:
    """`rows` are the batches and the validation rows made of `corpus`."""
    note_skipped(corpus.skipped)
    labelled = [each for each in rows if isinstance(each, LabelledBatches | LabelledRows)]
    if cut := sum(each.cut for each in labelled):
        say(f"Cut to their first {labelled[0].seq_len:,} tokens (train.seq_len): {cut:,} documents")
    for each in labelled:
        if isinstance(each, LabelledRows) and each.unseen:
            more = f" and {len(each.unseen) - NAMED} more" * (len(each.unseen) > NAMED)
            names = ", ".join(map(repr, each.unseen[:NAMED]))
            warn(f"validation labels unseen in training, which count as errors: {names}{more}")
