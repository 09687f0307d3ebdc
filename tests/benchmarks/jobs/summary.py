"""The tables of the whole jobs."""

import platform
import re
import statistics
from pathlib import Path

from tdict._arrays import kernels

from ..timing import BY_HAND, OURS, show_cell, table


def mean_speedups(jobs):
    """Return tdict's geometric mean speedups: over the fastest library, and over code by hand."""
    return (
        statistics.geometric_mean(job.speedup(job.fastest_library) for job in jobs),
        statistics.geometric_mean(job.speedup(BY_HAND) for job in jobs),
    )


def processor():
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def machine():
    return f"Processor: {processor()}. C extension: {'in use' if kernels.IS_COMPILED else 'off'}."


def report(jobs):
    """Return a table of the two baselines with their means, and a table of the other contenders."""
    baselines, others = [], []
    for job in jobs:
        library = job.fastest_library
        cells = {name: f"{name} {show_cell(job, name)}" for name in job.seconds}
        baselines.append([job.name, show_cell(job, OURS), cells[library], show_cell(job, BY_HAND)])
        rest = sorted(job.seconds.keys() - {OURS, library, BY_HAND}, key=job.seconds.get)
        others += [[job.name, "; ".join(cells[name] for name in rest)]] * bool(rest)
    baselines.append(["**Geometric mean**", "", *(f"**{x:.2f}x**" for x in mean_speedups(jobs))])
    tables = [table(["Job", OURS, "Fastest library", "By hand"], baselines)]
    if kernels.IS_COMPILED:
        tables.append(table(["Job", "Other contenders"], others))
    return "\n\n".join([*tables, machine()])
