"""The chart of the core table."""

import matplotlib.pyplot as plt
from matplotlib.ticker import NullFormatter

from .timing import OURS

PEERS = {
    "TensorDict": ("#0072b2", "o"),
    "tianshou": ("#d55e00", "s"),
    "treetensor": ("#cc79a7", "^"),
    "optree": ("#009e73", "D"),
}


def draw(jobs, path):
    figure, axes = plt.subplots(figsize=(8, 5.4), layout="constrained")
    for place, (peer, (colour, marker)) in enumerate(PEERS.items()):
        shift = 0.14 * (place - 1.5)  # so that equal times do not hide each other
        points = [
            (job.speedup(peer), y + shift) for y, job in enumerate(jobs) if peer in job.seconds
        ]
        axes.scatter(
            *zip(*points, strict=True), c=colour, marker=marker, label=peer, zorder=3, alpha=0.9
        )
    axes.axvline(1, color="black", label=OURS)
    axes.set_yticks(range(len(jobs)), [job.name.replace("`", "") for job in jobs])
    axes.invert_yaxis()
    axes.set_xscale("log")
    ticks = [t for t in (0.5, 1, 2, 5, 10, 20, 50, 100) if t <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("time as a multiple of tdict's (right of the line is slower than tdict)")
    axes.set_title("256 rows, 12 small tensors, one CPU thread", loc="left")
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
