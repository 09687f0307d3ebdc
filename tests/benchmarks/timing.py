"""Timing contenders side by side, and printing the result."""

import gc
import time
from dataclasses import dataclass, field

OURS, FLOOR, BY_HAND = "tdict", "floor", "by hand"


@dataclass
class Job:
    name: str
    contenders: dict  # by name, a function of no arguments
    per: int = 1  # how many operations one call makes
    rounds: int = 41  # with fewer than 10, each turn is a single call
    seconds: dict = field(default_factory=dict)

    def speedup(self, name):
        return self.seconds[name] / self.seconds[OURS]

    @property
    def fastest_library(self):
        return min(
            (name for name in self.seconds if not name.startswith((OURS, FLOOR, BY_HAND))),
            key=self.seconds.get,
        )


def _time(function, calls):
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def measure(job):
    """The lower quartile over rounds in which the contenders take turns, for about 5 ms each."""
    if job.seconds:
        return job
    gc.collect()
    gc.freeze()  # the collector stays on, but does not walk the peers' imports
    calls = {}
    for name, function in job.contenders.items():
        function()
        is_slow = job.rounds < 10
        calls[name] = (
            1 if is_slow else max(1, round(0.005 / min(_time(function, 1) for _ in range(9))))
        )
    samples = {name: [] for name in calls}
    names = list(calls)
    for turn in range(job.rounds):
        for name in names if turn % 2 else reversed(names):
            if calls[name] > 1:
                job.contenders[name]()  # so that nobody pays for the caches of the one before
            samples[name].append(_time(job.contenders[name], calls[name]))
    gc.unfreeze()
    job.seconds = {
        name: sorted(times)[len(times) // 4] / job.per for name, times in samples.items()
    }
    job.contenders = dict.fromkeys(names)
    return job


def show_time(seconds):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)):
        if seconds >= scale or unit == "ns":
            return f"{seconds / scale:.3g} {unit}".replace("1e+03", "1000")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def show_cell(job, name):
    if name not in job.seconds:
        return ""
    return show_time(job.seconds[name]) + f" ({job.speedup(name):.2f}x)" * (name != OURS)


def report(jobs):
    names = list(dict.fromkeys(name for job in jobs for name in job.seconds))
    if sum(len(job.seconds) for job in jobs) < 0.65 * len(names) * len(jobs):
        rows = [
            [
                job.name,
                show_cell(job, OURS),
                "; ".join(f"{name} {show_cell(job, name)}" for name in job.seconds if name != OURS),
            ]
            for job in jobs
        ]
        return table(["Job", OURS, "Others"], rows)
    rows = [[job.name, *[show_cell(job, name) for name in names]] for job in jobs]
    return table(["Job", *names], rows)
