"""`recipe=predict`: a label with probabilities, or an embedding, for every text of some files."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import atomic
from .data.files import read_texts
from .errors import UserError
from .formats import VERSIONS
from .model_folder import ModelFolder
from .reporting.omissions import note_skipped
from .reporting.terminal import counter, say
from .settings import Settings

BATCH = 256  # texts


def run(settings: Settings) -> None:
    folder, given = ModelFolder.open(str(settings.checkpoint)), settings.predict.input
    output = settings.predict.output or ("labels" if folder.labels else "embeddings")
    if output == "labels" and not folder.labels:
        raise UserError(
            f"predict.output=labels, but {folder.path} has no classifier: see recipe=finetune"
        )
    # A first reading finds a fault in the last line before the model has spent time on the others.
    skipped = Counter[str]()
    count = sum(1 for _ in read_texts(given, "predict.input", settings.data, skipped))
    note_skipped(skipped)
    if not count:
        raise UserError(f"predict.input: {given} holds no text")

    from .inference.loading import load_for

    model = load_for(settings, folder)
    records = read_texts(given, "predict.input", settings.data, Counter())

    def rows() -> Iterator[dict[str, Any]]:
        with counter("Predicting", "texts") as advance:
            while batch := list(itertools.islice(records, BATCH)):
                texts = [text for *_, text in batch]
                if output == "labels":
                    results = model.classify(texts)
                else:
                    results = [{"embedding": each} for each in model.embed(texts).tolist()]
                for (path, number, _), result in zip(batch, results, strict=True):
                    source = {"file": str(path), "record": number}
                    yield {"format_version": VERSIONS["predictions"], **source, **result}
                advance(len(batch))

    file = atomic.make_folder(Path(str(settings.run_dir)), "run_dir") / "predictions.jsonl"
    atomic.write_json_lines(file, rows())
    say(f"The {output} of {count:,} texts are in {file}")
