"""The token cache: text is tokenised once, into a folder named by everything that shaped it."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from ..base import atomic
from ..base.errors import UserError
from ..base.formats import VERSIONS, digest, read_json
from ..base.terminal import counter
from ..config.settings import DataSettings, TokenizerSettings
from .pieces import Piece, whole, with_holdout
from .sources import Source, open_sources
from .token_files import Split, SplitWriter
from .tokenizer import Tokenizer

BPE_SAMPLE = 10**8  # characters that a BPE is trained on; its memory grows with them
BATCH_CHARACTERS, BATCH_PIECES = 2**22, 2**13


@dataclass(frozen=True)
class Corpus:
    name: str
    tokenizer: Tokenizer
    train: Split
    valid: Split
    fingerprint: str  # a hash of the tokens, the document offsets and any labels
    skipped: dict[str, int]  # what was passed over, by kind
    guessed: list[Path]  # the files whose encoding is a guess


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
    source, valid = open_sources(data)
    train, name = (None, valid.name) if only_valid and valid else (source, source.name)
    tokenizer = _tokenizer_or_size(wanted)
    guessed = list(dict.fromkeys(path for each in (train, valid) if each for path in each.guessed))
    key = [
        VERSIONS["corpus"],
        train and train.identity,
        valid.identity if valid else data.valid_fraction,
        data.max_tokens,
        data.label_column,
        tokenizer if isinstance(tokenizer, int) else tokenizer.to_json(),
    ]
    folder = atomic.make_folder(cache_dir, "cache_dir") / digest(key)[:24]
    with FileLock(folder.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError, KeyError):  # absent or damaged
            return _open(folder, name, guessed)
        with atomic.replacing(folder) as draft:
            draft.mkdir()
            _build(draft, train, valid, data, tokenizer)
        return _open(folder, name, guessed)


def _tokenizer_or_size(wanted: TokenizerSettings | Tokenizer) -> Tokenizer | int:
    """The tokenizer, or the size of the BPE that is still to be trained."""
    if isinstance(wanted, Tokenizer):
        return wanted
    if wanted.kind == "bpe":
        return wanted.vocab_size
    return Tokenizer.pretrained(wanted.name) if wanted.name else Tokenizer.of_bytes()


def _open(folder: Path, name: str, guessed: list[Path]) -> Corpus:
    metadata = read_json(folder / "corpus.json", "corpus")
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    train, valid = (
        Split.open(folder / each, tokenizer, metadata[each]) for each in ("train", "valid")
    )
    fingerprint = digest(
        [metadata[each][key] for each in ("train", "valid") for key in ("sha256", "label_names")]
    )
    return Corpus(name, tokenizer, train, valid, fingerprint, metadata["skipped"], guessed)


def _build(
    folder: Path,
    train: Source | None,
    valid: Source | None,
    data: DataSettings,
    tokenizer: Tokenizer | int,
) -> None:
    def training_source(notes: Counter[str]) -> Iterator[Piece]:
        if train is None:
            return iter([])
        if valid is None:
            return with_holdout(train, data.valid_fraction, notes)
        return whole(train, "train", notes)

    if isinstance(tokenizer, int):
        sample = _training_text(training_source(Counter()), data.max_tokens)
        tokenizer = Tokenizer.train_bpe(sample, tokenizer)

    skipped: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        writers = {
            split: stack.enter_context(
                contextlib.closing(SplitWriter(folder / split, tokenizer, data.max_tokens))
            )
            for split in ("train", "valid")
        }
        if train:
            _tokenise(training_source(skipped), tokenizer, writers, "train")
        if valid:
            _tokenise(whole(valid, "valid", skipped), tokenizer, writers, "valid")
    if train and min(writer.tokens for writer in writers.values()) < 2:
        raise UserError(
            f"{train.name} is too short for both training and validation: "
            "add text, raise data.max_tokens or name separate validation data"
        )
    (folder / "tokenizer.json").write_text(tokenizer.to_json(), encoding="utf-8")
    metadata = {split: writer.metadata() for split, writer in writers.items()}
    metadata_file = {"format_version": VERSIONS["corpus"], "skipped": skipped, **metadata}
    (folder / "corpus.json").write_text(json.dumps(metadata_file), encoding="utf-8")


def _training_text(pieces: Iterable[Piece], max_tokens: int | None) -> Iterator[str]:
    left = min(BPE_SAMPLE, 4 * (max_tokens or BPE_SAMPLE))  # a token is about four characters
    with counter("Training the tokenizer", "characters") as advance:
        for piece in pieces:
            if piece.split == "train":
                yield piece.text
                advance(len(piece.text))
                if (left := left - len(piece.text)) <= 0:
                    return


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


def _tokenise(
    pieces: Iterable[Piece], tokenizer: Tokenizer, writers: dict[str, SplitWriter], until_full: str
) -> None:
    with counter(f"Tokenising ({until_full})", "tokens") as advance:
        for batch in _batches(pieces):
            for piece, ids in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                writers[piece.split].add(piece, ids)
                advance(len(ids))
                if writers[until_full].full and writers["valid"].tokens:
                    return
