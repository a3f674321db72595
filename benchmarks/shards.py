"""Time and peak memory of indexing token shards, and of a run on them, at two sizes.

The training shards are hard links to one file of random GPT-2 ids, so the disk's speed is not
measured.

python benchmarks/shards.py [KEY=VALUE ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gatefuse.recipes.base.terminal import say

SHARD_TOKENS, DOCUMENT_TOKENS, END_OF_TEXT = 10**8, 1000, 50256
RUN = ("experiment=cpu", "tokenizer=gpt2", "train.steps=100", "train.validate_every=100")


def write_shard(path: Path, seed: int) -> None:
    random = np.random.default_rng(seed)
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, SHARD_TOKENS
    with path.open("wb") as file:
        header.tofile(file)
        for _ in range(100):
            ids = random.integers(END_OF_TEXT, size=SHARD_TOKENS // 100, dtype="<u2")
            ids[::DOCUMENT_TOKENS] = END_OF_TEXT
            ids.tofile(file)


def measure(awaited: str, *arguments: str) -> str:
    """The seconds until a line that starts with `awaited`, and the whole job's peak memory."""
    command = [sys.executable, "-u", "-m", "gatefuse", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        times = [time.perf_counter() for line in job.stdout or () if line.startswith(awaited)]
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        sys.exit(1)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 2**20
    return f"{times[0] - start:.1f} s, {peak:,.0f} MiB"


def main() -> None:
    for count in (10, 100):
        with tempfile.TemporaryDirectory() as folder:
            write_shard(Path(folder, "web_val_000.bin"), seed=0)
            first = Path(folder, "web_train_000.bin")
            write_shard(first, seed=1)
            for number in range(1, count):
                Path(folder, f"web_train_{number:03}.bin").hardlink_to(first)
            data = ("data=tokens", f"data.train={folder}/*.bin", f"cache_dir={folder}/cache")
            job = (*RUN, *data, f"run_dir={folder}/run", "wandb.mode=disabled", *sys.argv[1:])
            say(f"{count * SHARD_TOKENS:,} tokens")
            say(f"  indexing: {measure('Ready', *job, 'recipe=prepare')}")
            say(f"  opening the index: {measure('Ready', *job, 'recipe=prepare')}")
            say(f"  to step 1: {measure('step 1/', *job)}")


if __name__ == "__main__":
    main()
