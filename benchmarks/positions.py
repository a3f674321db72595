"""The loss past the trained length, against that of the same tokens within it.

    python benchmarks/positions.py recipe=evaluate checkpoint=runs/NAME data=files data.valid=DIR

Late positions of a document hold other text than early ones, so `recipe=evaluate` cannot tell what
the length costs. Here each token is scored twice: after all of its document, and after so little of
it that the token stands in the second half of a trained row.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gatefuse.models.precision import DTYPES, autocast
from gatefuse.recipes import cli
from gatefuse.recipes.base.errors import UserError
from gatefuse.recipes.config.settings import Settings
from gatefuse.recipes.data.loading import load
from gatefuse.recipes.data.mixture import corpora_of
from gatefuse.recipes.folders.model import StoredModel
from gatefuse.recipes.inference.loading import load_for
from gatefuse.recipes.reporting.tables import Table, show

MULTIPLES = (2, 4)  # of the trained length, where the rows of the table end


def run(settings: Settings) -> None:
    if not settings.checkpoint:
        raise UserError("this benchmark needs checkpoint: a run or a model folder")
    stored = StoredModel.open(settings.checkpoint)
    data = load(settings.data, stored.tokenizer, Path(str(settings.cache_dir)), only_valid=True)
    objective, length = load_for(settings, stored).objective, stored.seq_len
    half = length // 2

    def losses(text: Tensor) -> Tensor:
        with torch.no_grad(), autocast(text.device, DTYPES[str(settings.precision)]):
            return objective.model.loss(text[None, :-1], text[None, 1:], reduction="none")[0]

    pairs = defaultdict(list)
    for corpus in corpora_of(data):
        tokens = np.array(corpus.valid.tokens[:], np.int64)
        for document in np.split(tokens, np.flatnonzero(tokens == stored.tokenizer.end_of_text)):
            text = torch.from_numpy(document[: MULTIPLES[-1] * length + 1]).to(objective.device)
            whole = losses(text) if len(text) > length + half else text[:0]
            for end in range(length + half, len(whole) + 1, half):
                within = losses(text[end - length : end + 1])[-half:]
                last = min(each * length for each in MULTIPLES if each * length >= end)
                pairs[last].append(torch.stack([whole[end - half : end], within]))
    scored = {last: torch.cat(each, dim=1) for last, each in sorted(pairs.items())}
    rows = [
        [f"{last:,}", f"{both.shape[1]:,}", *(f"{loss:.3f}" for loss in both.mean(1))]
        for last, both in scored.items()
    ]
    header = ("Positions to", "Tokens", "In the whole document", "Within the trained length")
    show(Table("Held-out loss", header, rows))


if __name__ == "__main__":
    cli.main(run)
