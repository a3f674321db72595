"""`recipe=evaluate`: a language model's loss, or a classifier's accuracy, on any data."""

from pathlib import Path

from . import tasks
from .base import atomic, machine
from .base.formats import VERSIONS, Record
from .base.terminal import say
from .config.settings import Settings
from .data.corpus import prepare
from .data.files import note_reading
from .folders.model import StoredModel
from .folders.run import RunFolder
from .reporting.scores import scores_table
from .reporting.tables import show


def run(settings: Settings) -> Record:
    model, options = StoredModel.open(str(settings.checkpoint)), settings.evaluate
    task, cache = tasks.stored_task(model.labels), Path(str(settings.cache_dir))
    corpus = prepare(task.columns(settings.data), model.tokenizer, cache, only_valid=True)
    rows = task.held_out(corpus, model.seq_len, options.max_tokens)
    part = "the held-out part of " if len(corpus.train.tokens) else ""
    say(f"Data: {len(corpus.valid.tokens):,} tokens, {part}{corpus.name}")
    note_reading(corpus.skipped, corpus.guessed)
    task.note_omissions(rows)

    from .inference.loading import load_for  # only now, so that a mistake is reported at once

    objective, folder = load_for(settings, model).objective, RunFolder.at(settings.run_dir).make()
    size = settings.train.micro_batch_size or objective.decoder.rows_per_pass(model.seq_len)
    scores = objective.validate(rows, size)
    results = {
        "format_version": VERSIONS["evaluation"],
        "checkpoint": str(model.path),
        "seq_len": model.seq_len,
        "kernels": objective.model.ops.backends,
        "data_fingerprint": corpus.fingerprint,
        "versions": machine.versions(),
        **scores,
        **task.further_scores(scores, objective, rows, options),
    }
    atomic.write_json(folder / "evaluation.json", results)
    task.report(results, folder.path)
    show(scores_table(results))
    say(f"\nevaluation.json and the plots are in {folder}")
    return results
