"""`recipe=generate`: continue one prompt in the terminal, or a file of them into a file."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

from . import atomic
from .data.files import read_texts
from .errors import UserError
from .formats import VERSIONS
from .model_folder import ModelFolder
from .reporting.omissions import note_skipped
from .reporting.terminal import counter, say
from .settings import Settings


def run(settings: Settings) -> None:
    folder, prompts = ModelFolder.open(str(settings.checkpoint)), [settings.prompt or ""]
    if settings.prompt_file:
        skipped = Counter[str]()
        records = read_texts(settings.prompt_file, "prompt_file", settings.data, skipped)
        prompts = [text for *_, text in records]
        note_skipped(skipped)
    if not prompts:
        raise UserError(f"prompt_file: {settings.prompt_file} holds no prompt")

    from .inference.loading import load_for  # only now, so that a mistake is reported at once

    model, options = load_for(settings, folder), asdict(settings.generate)
    size = options.pop("batch_size")
    if len(prompts) == 1:
        say(prompts[0], end="")
        for part in model.stream(prompts[0], seed=settings.seed, **options):
            say(part, end="")
        say()
        return

    file = atomic.make_folder(Path(str(settings.run_dir)), "run_dir") / "generations.jsonl"
    texts: list[str] = []
    with counter("Generating", "texts") as advance:
        for first in range(0, len(prompts), size):
            batch = prompts[first : first + size]
            texts += model.generate(batch, seed=settings.seed + first, **options)
            advance(len(batch))
    version = {"format_version": VERSIONS["generations"]}
    rows = (version | {"prompt": a, "text": b} for a, b in zip(prompts, texts, strict=True))
    atomic.write_json_lines(file, rows)
    say(f"The {len(texts):,} texts are in {file}")
