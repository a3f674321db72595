"""The run folder: locked by one process, with its settings, its logs and its checkpoints."""

import contextlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from ..base import atomic
from ..base.errors import UserError
from ..base.formats import VERSIONS, Record, read_json
from ..config.settings import Settings
from ..config.stored import StoredRun, read_values


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, run_dir: str | Path | None) -> "RunFolder":
        return cls(Path(str(run_dir)).expanduser())

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __str__(self) -> str:
        return str(self.path)

    def make(self) -> "RunFolder":
        atomic.make_folder(self.path, "run_dir")
        return self

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The lock is the operating system's, so a killed process leaves none behind."""
        try:
            lock = FileLock(self.make() / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(
                f"another process is running in {self}: choose another run_dir"
            ) from None
        with lock:
            yield

    def run_id(self) -> str:
        """The same for every process that continues this run."""
        if not (self / ".run_id").exists():
            atomic.write_text(self / ".run_id", secrets.token_hex(6))
        return (self / ".run_id").read_text(encoding="utf-8").strip()

    def checkpoints(self) -> list[Path]:
        """Oldest first. A copy under another name is the user's."""
        return sorted((self / "checkpoints").glob(f"step-{'[0-9]' * 9}.ckpt"))

    def is_unfinished(self) -> bool:
        """Whether its newest weights are in a checkpoint, and not in `model/`."""
        if not (saved := self.checkpoints()):
            return False
        if not ((self / "summary.json").exists() and (self / "model").exists()):
            return True
        finished_at = read_json(self / "summary.json", "summary").get("steps", 0)
        return int(saved[-1].stem.removeprefix("step-")) > finished_at

    def write_settings(self, settings: Settings) -> None:
        self.run_id()
        command = {"format_version": VERSIONS["command"], "overrides": settings.typed}
        atomic.write_json(self / "command.json", command)
        text = yaml.safe_dump(settings.as_dict(), sort_keys=False, allow_unicode=True)
        atomic.write_text(self / "config.yaml", text)

    def stored_run(self) -> StoredRun | None:
        if not ((self / ".run_id").exists() and (self / "config.yaml").exists()):
            return None
        command = self / "command.json"
        typed = read_json(command, "command")["overrides"] if command.exists() else None
        return StoredRun(read_values(self / "config.yaml"), typed, bool(self.checkpoints()))

    def append(self, log: str, row: Record) -> None:
        try:
            with (self / log).open("a", encoding="utf-8") as stream:
                stream.write(json.dumps(atomic.finite(row), ensure_ascii=False) + "\n")
        except OSError as error:
            raise UserError(f"cannot write {self / log}: {error.strerror}") from None

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows of steps that will be run again, and any line that a kill cut short."""
        path, kept = self / "metrics.jsonl", []
        for line in path.read_text("utf-8", "replace").splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
        atomic.write_text(path, "".join(kept))
