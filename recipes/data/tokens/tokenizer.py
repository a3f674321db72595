"""The tokenizers. Each is a `tokenizers` model with an end-of-text token, and saves as one file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from ...base.errors import UserError, reason
from ...base.machine import user_path
from .markers import CHAT, END_OF_TEXT, END_OF_TURN, Part, end_token, special_tokens
from .template import chat_template, fit_to_template

MAX_WORD = 1024  # bytes, in training a BPE: each merge reads a whole word again


def _byte_vocabulary() -> dict[str, int]:
    """Byte-level models write each byte as a visible character; the id here is the byte itself."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(character for character in alphabet if ord(character) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}


def _spellings(model: tokenizers.Tokenizer) -> dict[int, list[int]]:
    """Letter by letter, the special tokens that are also pieces of the vocabulary, as in T5's.

    The model would find such a piece in a user's text. The unknown token stays what it is.
    """

    def pieces(text: str) -> list[int]:
        try:
            return [token.id for token in model.model.tokenize(text)]
        except Exception:  # it has neither a piece for `text` nor an unknown token
            return []

    added = model.get_added_tokens_decoder()
    unknown = pieces("\U0010ffff")
    spellings = {}
    for token, each in added.items():
        if each.special and pieces(each.content) == [token] and token not in unknown:
            spellings[token] = [piece for letter in each.content for piece in pieces(letter)]
    return spellings


class Tokenizer:
    marks_starts = False  # whether batches mark where documents start, as an open model's do
    adds_start = True  # whether `document` puts a token before every text

    def __init__(self, model: tokenizers.Tokenizer) -> None:
        model.no_padding()
        model.no_truncation()
        name = end_token(model)
        model.add_special_tokens([name])
        model.encode_special_tokens = True  # a text that spells out the token is still plain text
        vocabulary = model.get_vocab()
        self.model = model
        self.end_of_text: int = vocabulary[name]
        self.start = self.end_of_text  # of a document
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.is_bytes = vocabulary == _byte_vocabulary() | {name: 256}
        self.special_ids = {vocabulary[token] for token in special_tokens(model)}
        self._spellings = _spellings(model)

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls(_byte_level(models.BPE(_byte_vocabulary(), [])))

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        model = _byte_level(models.BPE())
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        words = model.pre_tokenizer
        model.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(MAX_WORD)])
        model.train_from_iterator(texts, trainer)
        model.pre_tokenizer = words
        return cls(model)

    @classmethod
    def from_json(cls, text: str) -> "Tokenizer":
        return cls(tokenizers.Tokenizer.from_str(text))

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        try:
            return cls.from_json(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"cannot read {path} as a tokenizer: {reason(error)}") from None

    @classmethod
    def pretrained(cls, name: str) -> "Tokenizer":
        path = user_path(name)
        if path.exists() or path.suffix == ".json":
            return cls.from_file(path / "tokenizer.json" if path.is_dir() else path)
        import huggingface_hub

        try:
            path = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
        except Exception as error:  # from the hub, the network or the name's own form
            raise UserError(
                f"tokenizer.name: {name} is no file, and fetching it failed: {reason(error)} "
                "With no network, use tokenizer=pretrained tokenizer.name=path/to/tokenizer.json"
            ) from None
        return cls.from_file(path)

    def with_markers(self, markers: Sequence[str]) -> "Tokenizer":
        """A tokenizer that also has these special tokens. New ones get the ids after the last."""
        model = tokenizers.Tokenizer.from_str(self.to_json())
        model.add_special_tokens(list(markers))
        if END_OF_TURN in markers:
            added = model.get_added_tokens_decoder()
            fit_to_template(model, [added[token].content for token in self._spellings])
        return Tokenizer(model)

    def id_of(self, marker: str) -> int:
        """-1, which no token has, if this tokenizer lacks it."""
        found = self.model.token_to_id(marker)
        return -1 if found is None else found

    def ends(self, in_chat: bool) -> set[int]:
        """The tokens at which a generated text, or an answer, ends."""
        return {self.end_of_text, *map(self.id_of, CHAT if in_chat else ())}

    def chat_template(self) -> str:
        return chat_template(self.model)

    def to_json(self) -> str:
        return self.model.to_str()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each text, found on all cores."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self.model.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(self._as_text(encoding.ids), np.uint32) for encoding in encodings]

    def _as_text(self, ids: list[int]) -> list[int]:
        if not self._spellings or self._spellings.keys().isdisjoint(ids):
            return ids
        return [each for token in ids for each in self._spellings.get(token, [token])]

    def encode_parts(self, documents: Sequence[Sequence[Part]]) -> list[np.ndarray]:
        """The ids of each document. A part's marker may be empty."""
        texts = iter(self.encode([text for parts in documents for _, text in parts]))
        encoded = []
        for parts in documents:
            ids: list[int] = []
            for marker, _ in parts:
                if marker:
                    ids.append(self.id_of(marker))
                ids += next(texts).tolist()
            encoded.append(np.array(ids, np.int64))
        return encoded

    def document(self, ids: np.ndarray) -> np.ndarray:
        """A text's ids as a batch holds them, after the token that starts a document."""
        return np.concatenate([[self.start], ids]).astype(np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        return self.model.decode(list(ids))

    def count_bytes(self, ids: np.ndarray) -> int:
        """The bytes of text that `ids` stand for."""
        ids = ids[ids != self.end_of_text]
        return len(ids) if self.is_bytes else len(self.decode(ids.tolist()).encode())


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
