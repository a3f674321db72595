"""Keeps a run inside `train.hours`: if it falls behind, this finds the step at which it must end.

The pace is taken each time that a quarter of the time left has passed. So a short stall counts for
little, the end moves seldom, and the last look comes one step before the time is up.
"""

import statistics
from collections import deque

import torch
from torch import distributed

from ..base import clock
from .metrics import COMPILING_STEPS, LAG, Metrics
from .parallel import group_of_hosts
from .time_budget import last_step_due, last_step_within
from .timing import Timestamp

WATCHED_SHARE = 0.25  # of the time left
SLACK = 0.02  # of the time left, given up so that the end need not move again


class Deadline:
    """For a job whose trial has measured its costs."""

    def __init__(self, metrics: Metrics) -> None:
        job = metrics.job
        assert job.costs
        self.metrics = metrics
        self.costs = job.costs
        self.due = last_step_due(job.settings, job.costs)
        self.looked_at = clock.now()
        self.steps_seen = COMPILING_STEPS
        self.queued: deque[Timestamp] = deque()  # the ends of steps that the GPU may still be on
        self.hosts = group_of_hosts(metrics.state.fabric)

    def last_step(self) -> int:
        """At most the planned one. Each rank calls this after a step, and gets the first's."""
        if self.metrics.device.type == "cuda":  # the host would run far ahead of its GPU
            self.queued.append(Timestamp(self.metrics.device))
            if len(self.queued) > LAG:
                self.queued.popleft().wait()
        last = torch.tensor(self._own_answer())
        if self.hosts is not None:
            distributed.broadcast(last, src=0, group=self.hosts)
        return int(last)

    def _own_answer(self) -> int:
        step, planned, now = self.metrics.state.step, self.metrics.last_step, clock.now()
        if now - self.looked_at < WATCHED_SHARE * (self.due - self.looked_at):
            return planned
        self.looked_at = now
        if recent := self.metrics.steps[self.steps_seen :]:
            self.costs = self.costs._replace(step=statistics.fmean(each.seconds for each in recent))
            self.steps_seen += len(recent)

        train = self.metrics.job.settings.train
        left = self.due - now - len(self.queued) * self.costs.step
        if last_step_within(left, step, train, self.costs) >= planned:
            return planned
        left = (1 - SLACK) * left - self.costs.save  # a new end is saved at once
        return min(last_step_within(left, step, train, self.costs), planned)
