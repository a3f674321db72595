"""`recipe=predict`: labels, a number or an embedding for every text of some files."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from . import tasks
from .base import atomic
from .base.errors import UserError
from .base.formats import VERSIONS, Record
from .base.terminal import counter, say
from .config.settings import Settings
from .data.reading.files import Files, note_reading
from .folders.model import StoredModel
from .folders.run import RunFolder

BATCH = 256  # texts


def run(settings: Settings) -> Record:
    folder, given = StoredModel.open(str(settings.checkpoint)), settings.predict.input
    folder.check_pairs(settings.data)
    outputs = tasks.stored_task(folder.task).outputs
    if (output := settings.predict.output or outputs[0]) not in outputs:
        raise UserError(
            f"predict.output={output}, but {folder.path} has no "
            f"{'classifier' if output == 'labels' else 'regression head'}: see recipe=finetune"
        )
    # A first reading finds a fault in the last line before the model has spent time on the others.
    files = Files.find(given, "predict.input", replace(settings.data, label_column=None))
    skipped = files.passed_over.copy()
    count = sum(1 for _ in files.texts(skipped))
    note_reading(skipped, files.guessed(), files.doubts())
    if not count:
        raise UserError(f"predict.input: {given} holds no text")

    from .inference.loading import load_for

    model = load_for(settings, folder)
    records = files.texts(Counter())

    def rows() -> Iterator[Record]:
        with counter("Predicting", "texts") as advance:
            while batch := list(itertools.islice(records, BATCH)):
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
