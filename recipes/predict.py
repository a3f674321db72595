"""`recipe=predict`: labels, a number or an embedding for every text of some files."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from . import tasks
from .base import atomic
from .base.errors import UserError
from .base.formats import VERSIONS, Record
from .base.terminal import counter, say
from .config.settings import Settings
from .data.reading.files import Files
from .folders.model import StoredModel
from .folders.run import RunFolder
from .inference.loading import load_for

BATCH = 256  # texts
PROBABILITIES = 2**19  # at most, in a batch's results


def run(settings: Settings) -> Record:
    stored = StoredModel.open(str(settings.checkpoint))
    stored.check_pairs(settings.data)
    outputs = tasks.stored_task(stored.task).outputs
    output = settings.predict.output or outputs[0]
    if output not in outputs:
        head = "classifier" if output == "labels" else "regression head"
        raise UserError(
            f"predict.output={output}, but {stored.path} has no {head}: see recipe=finetune"
        )
    given = settings.predict.input
    files = Files.find(given, "predict.input", replace(settings.data, label_column=None))
    count = files.check(f"predict.input: {given}")
    model = load_for(settings, stored)
    records = files.texts(Counter())
    size = min(BATCH, math.ceil(PROBABILITIES / max(len(model.labels), 1)))

    def rows() -> Iterator[Record]:
        with counter("Predicting", "texts") as advance:
            while batch := list(itertools.islice(records, size)):
                texts = [text for *_, text in batch]
                if output != "embeddings":
                    results = model.predict(texts)
                else:
                    results = [{"embedding": each} for each in model.embed(texts).tolist()]
                for (path, number, _), result in zip(batch, results, strict=True):
                    source = {"file": str(path), "record": number}
                    yield {"format_version": VERSIONS["predictions"], **source, **result}
                advance(len(batch))

    file = RunFolder.at(settings.run_dir).claim("predictions.jsonl")
    atomic.write_json_lines(file, rows())
    say(f"The {output} of {count:,} texts are in {file}")
    return {"rows": atomic.JsonLines(file)}
