"""`recipe=generate`: continue a prompt or a file of them, or talk with a chat model."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, replace

from .base import atomic
from .base.formats import VERSIONS, Record
from .base.terminal import counter, note, say, write
from .config.settings import Settings
from .data.reading.files import Files
from .folders.model import StoredModel
from .folders.run import RunFolder
from .inference.loading import LoadedModel, load_for


def run(settings: Settings) -> Record:
    stored = StoredModel.open(str(settings.checkpoint))
    prompts = _prompts(settings)
    model = load_for(settings, stored)
    options = asdict(settings.generate)
    size = options.pop("batch_size")
    chats = stored.task.name == "chat"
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
            texts += model.generate(batch, batch_size=size, seed=settings.seed + first, **options)
            advance(len(batch))
    rows = _rows(prompts, texts)
    atomic.write_json_lines(file, rows)
    say(f"The {len(texts):,} texts are in {file}")
    return {"rows": rows}


def _show(parts: Iterable[str]) -> str:
    text = ""
    for part in parts:
        write(part)
        text += part
    write("\n")
    return text


def _converse(model: LoadedModel, seed: int, options: Record) -> list[Record]:
    """Answers each line of the standard input, with the conversation so far."""
    messages: list[Record] = []
    if sys.stdin.isatty():
        note("Type a message a line. Ctrl-D ends the conversation.")
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if sys.stdin.isatty() else "")
            if line.strip():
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
    files.check(f"prompt_file: {settings.prompt_file}")
    return [text for *_, text in files.texts(Counter())]


def _rows(prompts: list[str], texts: list[str]) -> list[Record]:
    version = {"format_version": VERSIONS["generations"]}
    return [version | {"prompt": a, "text": b} for a, b in zip(prompts, texts, strict=True)]
