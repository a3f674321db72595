"""A clock that only the work of a run moves, so that a test of time is the same on any machine."""

from gatefuse.recipes.base import clock
from gatefuse.recipes.tasks.objective import Objective
from gatefuse.recipes.training import timing

START = 1e9


class FakeClock:
    def __init__(self, setattr=setattr):
        self.elapsed = 0.0
        self.step_seconds = lambda: 10.0
        setattr(clock, "now", self.perf_counter)
        setattr(clock, "PROCESS_START", START)
        setattr(timing, "time", self)
        self.setattr = setattr
        self.charge(Objective, "forward", lambda *_: self.step_seconds())

    def perf_counter(self):
        return START + self.elapsed

    def charge(self, owner, name, seconds):
        """From now on, a call of that function takes `seconds(its arguments)`."""
        function = getattr(owner, name)

        def charging(*args, **options):
            self.elapsed += seconds(*args)
            return function(*args, **options)

        self.setattr(owner, name, charging)
