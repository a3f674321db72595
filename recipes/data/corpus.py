"""The token cache: text is tokenised once, into a folder named by everything that shaped it."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from ..base import atomic
from ..base.errors import UserError
from ..base.formats import VERSIONS, digest, read_json, sha256_of
from ..base.terminal import warn
from ..config.mixtures import about_source
from ..config.settings import DataSettings, TokenizerSettings
from .cache import cache_folder, remembered
from .reading.sources import Source, open_sources
from .tokens.token_files import KINDS, CannotResume, Split
from .tokens.tokenising import BPE_SAMPLE, PROGRESS, Text, tokenise, trained_once
from .tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Corpus:
    name: str
    tokenizer: Tokenizer
    train: Split
    valid: Split
    fingerprint: str  # a hash of the tokens, the document offsets and any labels
    skipped: dict[str, int]  # what was passed over, by kind
    guessed: list[Path]  # the files whose encoding is a guess
    doubts: list[str] = field(default_factory=list)  # to warn of
    described: str = ""  # the files and the columns that were read

    @property
    def scored_text(self) -> str | None:
        """Runs that share this were validated on the same text."""
        return self.valid.text_digest


def prepare(
    data: DataSettings,
    wanted: TokenizerSettings | Tokenizer,
    cache_dir: Path,
    *,
    only_valid: bool = False,
) -> Corpus:
    """The corpus from the cache, tokenised first if it is not there. Processes take turns.

    With `only_valid`, the training split is left empty where validation has a source of its own.
    """
    source, valid = open_sources(data, cache_dir)
    train = None if only_valid and valid else source
    text, tokenizer = Text(data, train, valid), tokenizer_or_size(wanted)
    sources = [each for each in (train, valid) if each]
    vocabulary = tokenizer if isinstance(tokenizer, int) else tokenizer.to_json()
    key = [VERSIONS["corpus"], *text.identity, vocabulary]
    folder = atomic.make_folder(cache_dir, "cache_dir") / digest(key)[:24]
    with FileLock(cache_folder(cache_dir / "locks") / folder.name):
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent or damaged
            return _open(folder, sources)
        _build(folder, text, tokenizer)
        return _open(folder, sources)


def tokenizer_or_size(wanted: TokenizerSettings | Tokenizer) -> Tokenizer | int:
    """The tokenizer, or the size of the BPE that is still to be trained."""
    if isinstance(wanted, Tokenizer):
        return wanted
    if wanted.kind == "bpe":
        return wanted.vocab_size
    return Tokenizer.pretrained(wanted.name) if wanted.name else Tokenizer.of_bytes()


def _open(folder: Path, sources: list[Source]) -> Corpus:
    """Raises ValueError if the files are not as they were written."""
    metadata = read_json(folder / "corpus.json", "corpus")
    files = [folder / f"{split}.{kind}" for split in ("train", "valid") for kind in KINDS]
    digests = remembered(folder.parent, "tokens", files, lambda: list(map(sha256_of, files)))
    if digests != metadata["train"]["sha256"] + metadata["valid"]["sha256"]:
        warn(f"the tokens in {folder} are damaged, and are made again")
        raise ValueError(folder)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    train, valid = (
        Split.open(folder / each, tokenizer, metadata[each]) for each in ("train", "valid")
    )
    fingerprint = digest(
        [metadata[each][key] for each in ("train", "valid") for key in ("sha256", "label_names")]
    )
    readings = [source.reading for source in sources]
    return Corpus(
        sources[0].name,
        tokenizer,
        train,
        valid,
        fingerprint,
        sum((each.passed_over for each in readings), Counter(metadata["skipped"])),
        list(dict.fromkeys(path for each in readings for path in each.guessed)),
        list(dict.fromkeys(doubt for each in readings for doubt in each.doubts)),
        readings[0].described,
    )


def _build(folder: Path, text: Text, tokenizer: Tokenizer | int) -> None:
    """An entry is whole once it has its `corpus.json`. Till then, it keeps the work done so far."""
    try:
        if (folder / "corpus.json").exists():  # damaged
            shutil.rmtree(folder)
        try:
            metadata = tokenise(text, tokenizer, folder)
        except CannotResume:
            shutil.rmtree(folder)
            metadata = tokenise(text, tokenizer, folder)
        atomic.write_json(folder / "corpus.json", metadata)
        (folder / PROGRESS).unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"cannot write {folder}: {error.strerror}; free some space, or choose another cache_dir"
        ) from None
    finally:
        if not ((folder / "corpus.json").exists() or (folder / PROGRESS).exists()):
            shutil.rmtree(folder, ignore_errors=True)


def shared_bpe(sources: dict[str, DataSettings], vocab_size: int, cache_dir: Path) -> Tokenizer:
    """One BPE for a mixture. Each source gives it as much text, so other weights can share it."""
    texts, key = {}, list[object]([VERSIONS["corpus"], vocab_size])
    for name, data in sources.items():
        with about_source(name):
            texts[name] = Text(data, *open_sources(data, cache_dir))
    key += [text.identity for text in texts.values()]
    file = cache_folder(cache_dir / "tokenizers") / digest(key)[:24]

    def sample() -> Iterator[str]:
        for name, text in texts.items():
            with about_source(name):
                yield from text.bpe_sample(BPE_SAMPLE // len(texts))

    with FileLock(file.with_suffix(".lock")):
        return trained_once(file.with_suffix(".json"), sample(), vocab_size)
