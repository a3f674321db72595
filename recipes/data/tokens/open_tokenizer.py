"""An open model's tokenizer. transformers loads it, and its files are kept byte for byte."""

import base64
import copy
import importlib.util
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers.processors import TemplateProcessing

from ....models.boundaries import marked
from ...base import atomic
from ...base.errors import UserError, reason
from ...base.formats import Record
from .markers import PAIR
from .tokenizer import Tokenizer

VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION = "generation_config.json"
FILES = (  # as glob patterns
    *VOCABULARIES,
    *("merges.txt", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja", GENERATION),
)
CONFIG_KEYS = (  # of the model's config.json
    *("vocab_size", "bos_token_id", "eos_token_id"),
    *("model_type", "tokenizer_class"),  # by which transformers chooses the tokenizer's class
    "transformers_version",  # without it, transformers calls any large tokenizer incorrect
)


class OpenTokenizer(Tokenizer):
    """It gives a text the ids that transformers gives it.

    `vocab_size` counts the rows of the model's embedding, which may have more than there are
    tokens. `stop_ids` end a generated text.
    """

    marks_starts = True

    def __init__(self, files: dict[str, bytes], config: Record) -> None:
        self.files, self.config = files, config
        self.in_transformers = loaded = _load_in_transformers(files, config)
        self.model = loaded.backend_tokenizer
        self.model.no_padding()
        self.model.no_truncation()
        self.is_bytes = False
        self.vocab_size = max(config.get("vocab_size", 0), max(loaded.get_vocab().values()) + 1)
        added = self.model.get_added_tokens_decoder()
        self.special_ids = {token for token, each in added.items() if each.special}
        self._spellings = {}
        if self.decode(self.encode(["a b"])[0].tolist()).strip() == "ab":
            raise ValueError(
                f"transformers loads it as a {type(loaded).__name__}, which drops its spaces; "
                "upgrade transformers, or correct tokenizer_class in tokenizer_config.json"
            )

        generation = json.loads(files[GENERATION]) if GENERATION in files else config
        ends = [*_listed(loaded.eos_token_id), *_listed(generation.get("eos_token_id"))]
        if not ends:
            raise ValueError("it names no end-of-text token (eos_token)")
        self.end_of_text = ends[0]
        self.stop_ids = set(ends)

        # Only the tokenizer can say whether a text gets its BOS: many have one, and add none.
        sample = self.model.encode("a")
        added_before = sample.sequence_ids.index(0) if 0 in sample.sequence_ids else 0
        if added_before > 1:
            raise ValueError(
                f"it starts a text with {added_before} tokens, and we take one or none"
            )
        self.adds_start = added_before == 1
        starts = [*sample.ids[:added_before], *_listed(generation.get("bos_token_id")), ends[0]]
        self.start = starts[0]  # if no text gets it, it still stands for an empty one

    @classmethod
    def load(cls, folder: Path, config_file: str = "config.json", **keys: Any) -> "OpenTokenizer":
        """From a folder as transformers saves a model. `keys` replace those of its config."""
        try:
            given = json.loads((folder / config_file).read_bytes()) | keys
            config = {key: given[key] for key in CONFIG_KEYS if given.get(key) is not None}
            return cls(_read(folder), config)
        except UserError:
            raise
        except Exception as error:  # neither library raises anything narrower
            raise UserError(f"cannot read the tokenizer in {folder}: {reason(error)}") from None

    def save(self, folder: Path) -> None:
        """Writes the files that were loaded, `generation_config.json` among them."""
        atomic.write_files(folder, self.files)

    def document(self, ids: np.ndarray) -> np.ndarray:
        if self.adds_start or not len(ids):
            ids = np.concatenate([[self.start], ids])
        return marked(ids)

    def ends(self, in_chat: bool) -> set[int]:
        return self.stop_ids

    def with_markers(self, markers: Sequence[str]) -> "OpenTokenizer":
        missing = [name for name in markers if self.id_of(name) not in self.special_ids]
        if not missing:
            return self
        larger = copy.deepcopy(self.in_transformers)
        larger.add_tokens(missing, special_tokens=True)
        if PAIR in missing:  # so that transformers joins two texts as training does
            start = [self.model.id_to_token(self.start)] if self.adds_start else []
            larger.backend_tokenizer.post_processor = TemplateProcessing(
                single=[*start, "$A"],
                pair=[*start, "$A", PAIR, "$B"],
                special_tokens=[(n, larger.convert_tokens_to_ids(n)) for n in (*start, PAIR)],
            )
        else:  # a template gives its markers as text
            larger.split_special_tokens = False
        with tempfile.TemporaryDirectory() as folder:
            larger.save_pretrained(folder)
            return self.with_files(_read(Path(folder)))

    def with_stop_token(self, token: int) -> "OpenTokenizer":
        of_config = {key: self.config.get(key) for key in ("bos_token_id", "eos_token_id")}
        generation = json.loads(self.files[GENERATION]) if GENERATION in self.files else of_config
        generation["eos_token_id"] = [*sorted(self.stop_ids), token]
        return self.with_files({GENERATION: json.dumps(generation, indent=2).encode()})

    def with_files(self, files: dict[str, bytes]) -> "OpenTokenizer":
        return OpenTokenizer(self.files | files, self.config)

    def to_json(self) -> str:
        files = {name: base64.b64encode(content).decode() for name, content in self.files.items()}
        return json.dumps({"open_model": self.config, "files": files}, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "OpenTokenizer":
        stored = json.loads(text)
        files = {name: base64.b64decode(content) for name, content in stored["files"].items()}
        return cls(files, stored["open_model"])


def _read(folder: Path) -> dict[str, bytes]:
    paths = [path for pattern in FILES for path in sorted(folder.glob(pattern))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _load_in_transformers(files: dict[str, bytes], config: Record) -> Any:
    if not importlib.util.find_spec("transformers"):
        raise UserError("an open model's tokenizer needs transformers: pip install transformers")
    if files.keys().isdisjoint(VOCABULARIES):
        raise ValueError("it has no tokenizer.json")
    for name in files:  # a checkpoint names them, and they become paths
        if not any(Path("/", name).match(f"/{pattern}") for pattern in FILES) or name[0] == "/":
            raise UserError(f"{name!r} is not one of a tokenizer's files")
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        atomic.write_files(Path(folder), files | {"config.json": json.dumps(config).encode()})
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _listed(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]
