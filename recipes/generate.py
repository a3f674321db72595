"""`recipe=generate`: continue a prompt or a file of them, or talk with a chat model."""

import contextlib
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from .base import atomic
from .base.errors import UserError
from .base.formats import VERSIONS, Record
from .base.terminal import counter, note, say, write
from .config.settings import Settings
from .data.reading.files import Files, note_reading
from .folders.model import StoredModel
from .folders.run import RunFolder

if TYPE_CHECKING:
    from .inference.loading import LoadedModel


def run(settings: Settings) -> Record:
    folder, prompts = StoredModel.open(str(settings.checkpoint)), _prompts(settings)

    from .inference.loading import load_for  # only now, so that a mistake is reported at once

    model, options = load_for(settings, folder), asdict(settings.generate)
    size = options.pop("batch_size")
    chats = folder.task.name == "chat"
    if chats and settings.prompt is None and not settings.prompt_file:
        return {"rows": _converse(model, settings.seed, options)}
    if len(prompts) == 1:
        write("" if chats else prompts[0])
        text = _show(model.stream(prompts[0], seed=settings.seed, **options))
        return {"rows": _rows(prompts, [text])}

    file = RunFolder.at(settings.run_dir).claim("generations.jsonl")
    texts: list[str] = []
    with counter("Generating", "texts") as advance:
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            texts += model.generate(batch, seed=settings.seed + first, **options)
            advance(len(batch))
    atomic.write_json_lines(file, rows := _rows(prompts, texts))
    say(f"The {len(texts):,} texts are in {file}")
    return {"rows": rows}


def _show(parts: Iterable[str]) -> str:
    text = ""
    for part in parts:
        write(part)
        text += part
    write("\n")
    return text


def _converse(model: "LoadedModel", seed: int, options: Record) -> list[Record]:
    """Answers each line of the standard input, with the conversation so far."""
    messages: list[Record] = []
    if is_typed := sys.stdin.isatty():
        note("Type a message a line. Ctrl-D ends the conversation.")
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " * is_typed)).strip():
                messages.append({"role": "user", "content": line})
                answer = _show(model.stream(messages, seed=seed + len(messages) // 2, **options))
                messages.append({"role": "assistant", "content": answer})
    texts = [message["content"] for message in messages]
    return _rows(texts[::2], texts[1::2])


def _prompts(settings: Settings) -> list[str]:
    if not settings.prompt_file:
        return [settings.prompt or ""]
    data = replace(settings.data, label_column=None, pair_column=None)
    files = Files.find(settings.prompt_file, "prompt_file", data)
    skipped = files.passed_over.copy()
    prompts = [text for *_, text in files.texts(skipped)]
    note_reading(skipped, files.guessed(), files.doubts())
    if not prompts:
        raise UserError(f"prompt_file: {settings.prompt_file} holds no prompt")
    return prompts


def _rows(prompts: list[str], texts: list[str]) -> list[Record]:
    version = {"format_version": VERSIONS["generations"]}
    return [version | {"prompt": a, "text": b} for a, b in zip(prompts, texts, strict=True)]
