"""A tokenizer of either kind, in a checkpoint and in a model folder."""

import json
from pathlib import Path

from .open_tokenizer import FILES, OpenTokenizer
from .tokenizer import Tokenizer

# Our config.json takes the place of an open model's, so this keeps what its tokenizer reads there.
OPEN_CONFIG = "open_tokenizer.json"


def tokenizer_from_json(text: str) -> Tokenizer:
    """The reverse of `to_json`."""
    kind = OpenTokenizer if "open_model" in json.loads(text) else Tokenizer
    return kind.from_json(text)


def tokenizer_files(tokenizer: Tokenizer, chats: bool) -> dict[str, bytes]:
    """What a model folder holds of it, by file name."""
    if isinstance(tokenizer, OpenTokenizer):
        return tokenizer.files | {OPEN_CONFIG: json.dumps(tokenizer.config).encode()}
    files = {"tokenizer.json": tokenizer.to_json().encode()}
    if chats:
        files["chat_template.jinja"] = tokenizer.chat_template().encode()
    return files


def tokenizer_in(folder: Path) -> Tokenizer:
    """The reverse of `tokenizer_files`."""
    if (folder / OPEN_CONFIG).exists():
        return OpenTokenizer.load(folder, OPEN_CONFIG)
    return Tokenizer.from_file(folder / "tokenizer.json")


def remove_tokenizer(folder: Path) -> None:
    """Those files of a model folder that `tokenizer_files` named."""
    is_open = (folder / OPEN_CONFIG).exists()
    for pattern in (*FILES, OPEN_CONFIG) if is_open else ("tokenizer.json", "chat_template.jinja"):
        for file in list(folder.glob(pattern)):
            file.unlink()
