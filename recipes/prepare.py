"""`recipe=prepare`: tokenise text and index shards ahead of a run, with no GPU."""

from pathlib import Path

from . import tasks
from .base import atomic
from .base.formats import VERSIONS, Record
from .base.terminal import say, warn
from .config.settings import Settings
from .data.loading import describe, load, note_doubts
from .data.mixture import Data, Mixture, corpora_of, is_whole
from .folders.model import StoredModel
from .folders.run import RunFolder
from .tasks.demand import needed_for, tokens_of_budget


def run(settings: Settings) -> Record:
    start = StoredModel.open(settings.checkpoint) if settings.checkpoint else None
    columns = tasks.kind_for(settings, settings.prepare.recipe).columns(settings.data)
    tokenizer = start.tokenizer if start else settings.tokenizer
    tokens = tokens_of_budget(settings.train)
    needed = needed_for(columns, settings.train, tokens)
    data = load(columns, tokenizer, Path(str(settings.cache_dir)), needed=needed)
    for corpus in corpora_of(data):
        say(f"Data: {describe(corpus)}")
    note_doubts(data)
    if tokens == 0 and not is_whole(data):
        warn(
            "a budget of time does not say how far to read the hub's text: give "
            "train.tokens, or use recipe=plan on the run's GPU"
        )

    results = {
        "format_version": VERSIONS["prepared"],
        "cache_dir": settings.cache_dir,
        "vocab_size": data.tokenizer.vocab_size,
        **_figures(data),
    }
    if isinstance(data, Mixture):
        results["sources"] = {name: _figures(corpus) for name, corpus in data.corpora.items()}
    atomic.write_json(RunFolder.at(settings.run_dir).claim("prepared.json"), results)
    used = settings.checkpoint or settings.tokenizer.name or settings.tokenizer.kind
    say(f"Ready in {settings.cache_dir}, for a run with the same data and tokenizer ({used})")
    return results


def _figures(data: Data) -> Record:
    corpora = corpora_of(data)
    return {
        "data_fingerprint": data.fingerprint,
        "train_tokens": sum(len(corpus.train.tokens) for corpus in corpora),
        "train_documents": sum(corpus.train.documents for corpus in corpora),
        "valid_tokens": sum(len(corpus.valid.tokens) for corpus in corpora),
    }
