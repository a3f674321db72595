"""`recipe=generate`: continue one prompt in the terminal, or a file of them into a file."""

from collections import Counter
from dataclasses import asdict

from .base import atomic
from .base.errors import UserError
from .base.formats import VERSIONS, Record
from .base.terminal import counter, say
from .config.settings import Settings
from .data.files import find_files, guessed_files, note_reading, read_texts
from .folders.model import StoredModel
from .folders.run import RunFolder


def run(settings: Settings) -> Record:
    folder, prompts = StoredModel.open(str(settings.checkpoint)), _prompts(settings)

    from .inference.loading import load_for  # only now, so that a mistake is reported at once

    model, options = load_for(settings, folder), asdict(settings.generate)
    size = options.pop("batch_size")
    if len(prompts) == 1:
        say(text := prompts[0], end="")
        for part in model.stream(prompts[0], seed=settings.seed, **options):
            say(part, end="")
            text += part
        say()
        return {"rows": _rows(prompts, [text.removeprefix(prompts[0])])}

    file = RunFolder.at(settings.run_dir).make() / "generations.jsonl"
    texts: list[str] = []
    with counter("Generating", "texts") as advance:
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            texts += model.generate(batch, seed=settings.seed + first, **options)
            advance(len(batch))
    atomic.write_json_lines(file, rows := _rows(prompts, texts))
    say(f"The {len(texts):,} texts are in {file}")
    return {"rows": rows}


def _prompts(settings: Settings) -> list[str]:
    if not settings.prompt_file:
        return [settings.prompt or ""]
    paths = find_files(settings.prompt_file, "prompt_file", skipped := Counter[str]())
    prompts = [text for *_, text in read_texts(paths, settings.data, skipped)]
    note_reading(skipped, guessed_files(paths, settings.data))
    if not prompts:
        raise UserError(f"prompt_file: {settings.prompt_file} holds no prompt")
    return prompts


def _rows(prompts: list[str], texts: list[str]) -> list[Record]:
    version = {"format_version": VERSIONS["generations"]}
    return [version | {"prompt": a, "text": b} for a, b in zip(prompts, texts, strict=True)]
