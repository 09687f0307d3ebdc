"""The chart of the whole jobs."""

import matplotlib.pyplot as plt

from ..timing import BY_HAND, OURS, show_time
from .summary import machine, mean_speedups

FASTER, SLOWER = "#0072b2", "#d55e00"


def _panel(axes, title, speedups, names):
    """Draw bars from 1 on a log axis, so that a loss is as long as a win by the same factor."""
    for row, (speedup, name) in enumerate(zip(speedups, names, strict=True)):
        wins = speedup >= 1
        axes.barh(row, speedup - 1, 0.6, left=1, color=FASTER if wins else SLOWER)
        label = f"{max(speedup, 1 / speedup):.1f}x {'faster' if wins else 'slower'}"
        if label.startswith("1.0x"):
            label = "same speed"
        axes.annotate(  # on the side of the line that the bar leaves free
            f"{label}\n{name}".strip(),
            (1, row),
            (-5 if wins else 5, 0),
            textcoords="offset points",
            horizontalalignment="right" if wins else "left",
            verticalalignment="center",
            fontweight="bold" if row == len(names) - 1 else "normal",
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.axhline(len(names) - 1.5, color="0.8", linewidth=1)
    axes.set_title(title)
    axes.set_xlabel("tdict's relative speed (log scale)")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)


def draw(jobs, path):
    figure, (left, right) = plt.subplots(
        1, 2, figsize=(11, 6.4), sharex=True, sharey=True, layout="constrained"
    )
    library_mean, hand_mean = mean_speedups(jobs)
    over_library = [*(job.speedup(job.fastest_library) for job in jobs), library_mean]
    over_hand = [*(job.speedup(BY_HAND) for job in jobs), hand_mean]
    libraries = [f"vs {job.fastest_library.replace('`', '')}" for job in jobs]
    _panel(left, "tdict against the fastest library", over_library, [*libraries, ""])
    _panel(right, "tdict against hand-written code", over_hand, [""] * len(over_hand))

    left.set_xscale("log")
    left.minorticks_off()
    left.set_xticks([1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8], ["1/8", "1/4", "1/2", "1", "2", "4", "8"])
    limit = 1.15 * max(4, *(max(x, 1 / x) for x in over_library + over_hand))
    left.set_xlim(1 / limit, limit)
    labels = [f"{job.name}\ntdict: {show_time(job.seconds[OURS])}" for job in jobs]
    labels = [*(label.replace("`", "") for label in labels), "geometric mean"]
    left.set_yticks(range(len(labels)), labels)
    left.invert_yaxis()
    figure.supxlabel(f"On one thread. {machine()}", fontsize="small")
    figure.savefig(path, dpi=110)
