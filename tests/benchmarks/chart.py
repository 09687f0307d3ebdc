"""The chart of the whole jobs."""

import matplotlib.pyplot as plt

from .timing import OURS, show_time


def draw(jobs, path):
    figure, axes = plt.subplots(figsize=(8.5, 3.4), layout="constrained")
    speedups = [job.speedup(job.fastest_peer) for job in jobs]
    bars = axes.barh([job.name.replace("`", "") for job in jobs], speedups, 0.6, color="#0072b2")
    labels = [
        f"{speedup:.1f}x {job.fastest_peer.strip('`')} ({show_time(job.seconds[OURS])})"
        for job, speedup in zip(jobs, speedups, strict=True)
    ]
    axes.bar_label(bars, labels, padding=4)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.45 * max(speedups))
    axes.set_xlabel("times as fast as the fastest peer, which is at 1 (and tdict's time)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
