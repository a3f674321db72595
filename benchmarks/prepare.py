"""Time and peak memory of tokenising into an empty cache.

python benchmarks/prepare.py data=files data.train=books tokenizer=gpt2
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from gatefuse.recipes import cli
from gatefuse.recipes.base.terminal import say
from gatefuse.recipes.config.settings import Settings
from gatefuse.recipes.data.loading import load
from gatefuse.recipes.data.mixture import corpora_of


def run(settings: Settings) -> None:
    start, busy = time.perf_counter(), time.process_time()
    with tempfile.TemporaryDirectory() as cache:
        corpora = corpora_of(load(settings.data, settings.tokenizer, Path(cache)))
        tokens = sum(len(each.train.tokens) + len(each.valid.tokens) for each in corpora)
    seconds, busy = time.perf_counter() - start, time.process_time() - busy
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20
    say(f"{tokens:,} tokens in {seconds:.0f} s on {busy / seconds:.1f} cores, in {peak:.0f} MiB")


if __name__ == "__main__":
    cli.main(run)
