"""From the `data.*` keys to tokens: text through the cache, ready shards, or a mixture of them."""

from dataclasses import replace
from pathlib import Path

from ..base.errors import UserError
from ..config.mixtures import about_source, for_source, shares_of, sources_of
from ..config.settings import DataSettings, TokenizerSettings
from .corpus import Corpus, prepare, shared_bpe, tokenizer_or_size
from .mixture import Data, Mixture, corpora_of
from .reading.files import note_reading
from .shards.corpus import open_tokens
from .tokens.tokenising import markers_of
from .tokens.tokenizer import Tokenizer

SAMPLE = 80  # tokens are decoded, and as many characters shown


def load(
    data: DataSettings,
    wanted: TokenizerSettings | Tokenizer,
    cache_dir: Path,
    *,
    only_valid: bool = False,
) -> Data:
    """With `only_valid`, a training split is left empty where validation has data of its own."""
    if data.source != "mixture":
        return _corpus(data, wanted, cache_dir, only_valid)
    sources, corpora = sources_of(data), {}
    for name, source in sources.items():
        with about_source(name):
            _check_shards(source, wanted)
    tokenizer = tokenizer_or_size(wanted)
    if isinstance(tokenizer, int):
        tokenizer = shared_bpe(sources, tokenizer, cache_dir)
    tokenizer = tokenizer.with_markers(markers_of(data))
    for name, source in sources.items():
        with about_source(name):
            corpus = _corpus(source, tokenizer, cache_dir, only_valid)
        doubts = [for_source(name, doubt) for doubt in corpus.doubts]
        corpora[name] = replace(corpus, name=for_source(name, corpus.name), doubts=doubts)
    return Mixture(tokenizer, corpora, shares_of(data))


def _corpus(
    data: DataSettings, wanted: TokenizerSettings | Tokenizer, cache_dir: Path, only_valid: bool
) -> Corpus:
    if data.source != "tokens":
        return prepare(data, wanted, cache_dir, only_valid=only_valid)
    _check_shards(data, wanted)
    tokenizer = tokenizer_or_size(wanted)
    assert isinstance(tokenizer, Tokenizer)
    return open_tokens(data, tokenizer, cache_dir, only_valid=only_valid)


def _check_shards(data: DataSettings, wanted: TokenizerSettings | Tokenizer) -> None:
    if data.source != "tokens":
        return
    if data.task != "pretrain":
        raise UserError("data=tokens has no labels, which fine-tuning needs: use data=files")
    if isinstance(wanted, TokenizerSettings) and wanted.kind == "bpe":
        raise UserError(
            "data=tokens needs the tokenizer that made the ids, and tokenizer=bpe trains a new "
            "one: give tokenizer=gpt2, or tokenizer=pretrained with tokenizer.name"
        )


def describe(corpus: Corpus) -> str:
    """Two lines, which show at a glance whether the right text was read."""
    start = corpus.tokenizer.model.decode(corpus.train.tokens[1:SAMPLE].tolist(), False)
    return (
        f"{len(corpus.train.tokens):,} training tokens in {corpus.train.documents:,} "
        f"documents and {len(corpus.valid.tokens):,} for validation, from {corpus.name}"
        f"{': ' * bool(corpus.described)}{corpus.described}\nIt starts: {start[:SAMPLE]!r}"
    )


def note_doubts(data: Data) -> None:
    """Say what was skipped, what was guessed and what looks wrong."""
    for corpus in corpora_of(data):
        note_reading(corpus.skipped, corpus.guessed, corpus.doubts)
