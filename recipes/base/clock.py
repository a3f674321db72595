"""The wall clock that `train.hours` counts on. Every process of a job reads the same one."""

import time

PROCESS_START = time.time()  # the command line imports this module before torch


def now() -> float:
    return time.time()
