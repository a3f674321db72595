"""From the `data.*` keys to tokens: text through the cache, ready shards, or a mixture of them."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..base import atomic
from ..base.errors import UserError
from ..base.formats import VERSIONS, digest
from ..config.mixtures import about_source, for_source, reads_pairs, shares_of, sources_of
from ..config.settings import DataSettings, TokenizerSettings
from .cache import cache_folder, open_or_build
from .corpus import Corpus
from .mixture import Data, Mixture, corpora_of
from .reading.files import note_reading
from .reading.pieces import Text
from .reading.sources import as_plain_text
from .shards.corpus import open_tokens
from .tokenising.entries import tokenised
from .tokens.markers import CHAT, PAIR
from .tokens.tokenizer import Tokenizer

BPE_SAMPLE = 10**8  # characters that a BPE is trained on; its memory grows with them
SHOWN = 80  # tokens are decoded, and as many characters shown
ONLY = ""  # the name of the one source of data that is no mixture


def load(
    data: DataSettings,
    wanted: TokenizerSettings | Tokenizer,
    cache_dir: Path,
    *,
    only_valid: bool = False,
) -> Data:
    """With `only_valid`, a training split is left empty where validation has data of its own."""
    sources = _sources(data)
    texts = {}
    for name, source in sources.items():
        with _about(name):
            if data.task == "chat" and name != ONLY:
                source = sources[name] = as_plain_text(source, cache_dir) or source
            if source.source == "tokens":
                _check_shards(source, wanted)
            else:
                texts[name] = Text.open(source, cache_dir, only_valid)

    tokenizer = _tokenizer(wanted, texts, cache_dir)
    if data.task == "chat":
        tokenizer = tokenizer.with_markers(CHAT)
    elif reads_pairs(data):
        tokenizer = tokenizer.with_markers([PAIR])

    corpora = {}
    for name, source in sources.items():
        with _about(name):
            if name in texts:
                corpus = tokenised(texts[name], tokenizer, cache_dir)
            else:
                corpus = open_tokens(source, tokenizer, cache_dir, only_valid)
        corpus = replace(corpus, task=source.task)
        if name == ONLY:
            return corpus
        warnings = [for_source(name, warning) for warning in corpus.warnings]
        corpora[name] = replace(corpus, name=for_source(name, corpus.name), warnings=warnings)
    return Mixture(tokenizer, corpora, shares_of(data))


def is_plain_text(data: DataSettings, cache_dir: Path) -> bool:
    """Whether the data given to a chat model holds texts alone, and no conversation."""
    for name, source in _sources(data).items():
        with _about(name):
            if not as_plain_text(source, cache_dir):
                return False
    return True


def _sources(data: DataSettings) -> dict[str, DataSettings]:
    return sources_of(data) if data.source == "mixture" else {ONLY: data}


def _about(name: str) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if name == ONLY else about_source(name)


def _check_shards(data: DataSettings, wanted: TokenizerSettings | Tokenizer) -> None:
    if data.task != "pretrain":
        raise UserError("data=tokens has no labels, which fine-tuning needs: use data=files")
    if isinstance(wanted, TokenizerSettings) and wanted.kind == "bpe":
        raise UserError(
            "data=tokens needs the tokenizer that made the ids, and tokenizer=bpe trains a new "
            "one: give tokenizer=gpt2, or tokenizer=pretrained with tokenizer.name"
        )


def _tokenizer(
    wanted: TokenizerSettings | Tokenizer, texts: dict[str, Text], cache_dir: Path
) -> Tokenizer:
    """A BPE learns from as much text of each source, so that other weights can share it."""
    if isinstance(wanted, Tokenizer):
        return wanted
    if wanted.kind != "bpe":
        return Tokenizer.pretrained(wanted.name) if wanted.name else Tokenizer.of_bytes()

    def sample() -> Iterator[str]:
        for name, text in texts.items():
            with _about(name):
                yield from text.bpe_sample(BPE_SAMPLE // len(texts))

    def train() -> None:
        atomic.write_text(file, Tokenizer.train_bpe(sample(), wanted.vocab_size).to_json())

    key = [VERSIONS["corpus"], wanted.vocab_size, [text.identity for text in texts.values()]]
    file = cache_folder(cache_dir / "tokenizers") / f"{digest(key)[:24]}.json"
    return open_or_build(file.with_suffix(".lock"), lambda: Tokenizer.from_file(file), train)


def describe(corpus: Corpus) -> str:
    """Two lines, which show at a glance whether the right text was read."""
    ids = corpus.train.tokens[1:SHOWN].tolist()
    start = corpus.tokenizer.model.decode(ids, skip_special_tokens=False)
    source = f"{corpus.name}: {corpus.described}" if corpus.described else corpus.name
    return (
        f"{len(corpus.train.tokens):,} training tokens in {corpus.train.documents:,} "
        f"documents and {len(corpus.valid.tokens):,} for validation, from {source}\n"
        f"It starts: {start[:SHOWN]!r}"
    )


def note_doubts(data: Data) -> None:
    """Say what was skipped, what was guessed and what looks wrong."""
    for corpus in corpora_of(data):
        note_reading(corpus.skipped, corpus.warnings)
