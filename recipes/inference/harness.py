"""lm-evaluation-harness on a loaded model, and so on whichever kernels that has."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from ..base.errors import UserError, reason
from ..base.formats import Record
from ..base.machine import user_path
from ..base.terminal import counter
from ..config.settings import EvaluateSettings
from ..folders.model import StoredModel
from ..tasks.task import IGNORED
from .loading import LoadedModel

MAX_NEW_TOKENS = 256  # the harness's own default

Row = tuple[list[int], int]  # tokens, and how many at their end are scored


def load_tasks(names: list[str]) -> list[Any]:
    """Each name is one that the harness knows, or a task's YAML file."""
    files = {name: user_path(name) for name in names}
    # Indexing the harness's own tasks takes seconds.
    manager = TaskManager(include_defaults=not all(map(Path.is_file, files.values())))
    for name in names:
        if name not in manager.all_tasks and not files[name].is_file():
            close = difflib.get_close_matches(name, manager.all_tasks, n=1)
            remedy = f"did you mean {close[0]}?" if close else "`lm-eval ls tasks` lists them"
            raise UserError(f"evaluate.tasks: {name} is neither a task nor a file: {remedy}")
    try:
        loaded = manager.load([n if n in manager.all_tasks else str(files[n]) for n in names])
    except Exception as error:  # from a task's file, its code, the hub or the network
        raise UserError(
            f"evaluate.tasks: cannot load {', '.join(names)}: {reason(error)}. "
            "Check the task's data set and the network"
        ) from error
    members = {member for group in loaded["group_map"].values() for member in group}
    return [
        each for name, each in (loaded["groups"] | loaded["tasks"]).items() if name not in members
    ]


def run_tasks(
    model: LoadedModel, stored: StoredModel, tasks: list[Any], options: EvaluateSettings, seed: int
) -> dict[str, Record]:
    """The numbers of each task, under the harness's names."""
    if unsafe := [task.task_name for task in tasks if getattr(task, "UNSAFE_CODE", False)]:
        raise UserError(
            f"evaluate.tasks: {unsafe[0]} runs the code that a model writes: leave it out"
        )
    results = lm_eval.simple_evaluate(
        HarnessModel(model, stored, seed),
        tasks=tasks,
        num_fewshot=options.num_fewshot,
        limit=options.limit,
        log_samples=False,
        task_manager=TaskManager(include_defaults=False),
    )
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in scores.items()
            if "," in name and not isinstance(value, str)
        }
        for task, scores in results["results"].items()
    }


class HarnessModel(TemplateLM):
    """Every text starts a document. As in training, the model reads `seq_len` tokens at most."""

    def __init__(self, model: LoadedModel, stored: StoredModel, seed: int) -> None:
        super().__init__()
        self.loaded, self.objective, self.seed = model, model.objective, seed
        self.stored, self.seq_len = stored, stored.seq_len

    @property
    def eot_token_id(self) -> int:
        return self.objective.end_of_text

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        ids = self.stored.tokenizer.encode([string])[0].tolist()
        return ids if add_special_tokens is False else [self.eot_token_id, *ids]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        rows = [
            ((context + ending)[-max(self.seq_len, len(ending)) - 1 :], len(ending))
            for _, context, ending in requests
        ]
        return self._score(rows)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self.tok_encode(request.args[0]) for request in requests]
        cut = [
            [
                ids[start : start + self.seq_len + 1]
                for start in range(0, len(ids) - 1, self.seq_len)
            ]
            for ids in texts
        ]
        scores = iter(self._score([(row, len(row) - 1) for rows in cut for row in rows]))
        return [sum(next(scores)[0] for _ in rows) for rows in cut]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts = []
        with counter("Generating", "texts") as advance:
            for number, (prompt, given) in enumerate(request.args for request in requests):
                options, text = normalize_gen_kwargs(given, MAX_NEW_TOKENS), ""
                sampling = {key: options[key] for key in ("top_k", "top_p") if options.get(key)}
                for part in self.loaded.stream(
                    prompt,
                    max_new_tokens=options["max_gen_toks"],
                    temperature=options.get("temperature", 0),
                    seed=self.seed + number,
                    **sampling,
                ):
                    text += part
                    if ends := [text.find(end) for end in options["until"] if end and end in text]:
                        text = text[: min(ends)]
                        break
                texts.append(text)
                advance(1)
        return texts

    def _score(self, rows: list[Row]) -> list[tuple[float, bool]]:
        """Each row's log-probability, and whether greedy decoding would give its scored tokens."""
        order = sorted(range(len(rows)), key=lambda number: -len(rows[number][0]))
        scores: dict[int, tuple[float, bool]] = {}
        with counter("Scoring", "texts") as advance:
            while (first := len(scores)) < len(rows):
                size = self.objective.decoder.rows_per_pass(len(rows[order[first]][0]))
                numbers = order[first : first + size]
                scores |= zip(numbers, self._score_batch([rows[n] for n in numbers]), strict=True)
                advance(len(numbers))
        return [scores[number] for number in range(len(rows))]

    @torch.no_grad()
    def _score_batch(self, rows: list[Row]) -> Iterator[tuple[float, bool]]:
        tokens = np.full((len(rows), max(len(rows[0][0]), 2)), self.eot_token_id)
        targets = np.full_like(tokens, IGNORED)
        for number, (ids, scored) in enumerate(rows):
            tokens[number, : len(ids)] = ids
            targets[number, len(ids) - scored : len(ids)] = ids[len(ids) - scored :]
        model, chunks = self.objective.model, self.objective.decoder.prefill
        hidden = torch.cat([chunk for chunk, _ in chunks(torch.from_numpy(tokens[:, :-1]))], dim=1)
        wanted = torch.from_numpy(targets[:, 1:]).to(hidden.device)
        hidden, wanted = hidden[wanted != IGNORED].float(), wanted[wanted != IGNORED]
        nats = model.ops.linear_cross_entropy(
            hidden, model.embedding.weight, wanted, reduction="none"
        )
        greedy = model.logits(hidden).argmax(-1) == wanted
        counts = [scored for _, scored in rows]
        parts = zip(nats.cpu().double().split(counts), greedy.cpu().split(counts), strict=True)
        return ((-float(own.sum()), bool(hits.all())) for own, hits in parts)
