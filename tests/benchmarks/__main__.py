"""Prints the benchmark tables: python -m tests.benchmarks [--write] [table ...]"""

import argparse
import logging
import os
import re
import warnings
from pathlib import Path

import torch

from tdict._arrays import kernels

from . import (
    buffers,
    composing,
    core,
    corpora,
    gpu,
    jobs,
    loading,
    ragged,
    replay_ids,
    scale,
    sequences,
    share,
    storage,
    tables,
    transport,
    typed,
)
from .jobs import chart, corpus, episodes, summary
from .timing import measure, report

DOCS = Path(__file__).parents[2] / "docs"
TIMED = {
    "jobs": jobs.jobs,
    "epochs": corpus.other_sizes,
    "core": core.tensors,
    "deepcopy": core.copies,
    "numpy": core.ndarrays,
    "loading": loading.jobs,
    "ragged": ragged.jobs,
    "sequences": sequences.jobs,
    "tables": tables.jobs,
    "typed": typed.jobs,
    "buffers": buffers.jobs,
    "replay": episodes.jobs,
    "replay-ids": replay_ids.jobs,
    "compile": buffers.compiled,
    "storage": storage.jobs,
    "shards": corpora.jobs,
    "composing": composing.jobs,
    "transport": transport.jobs,
    "gpu": gpu.jobs,
}
OTHERS = {
    "corpus": ragged.memory,
    "sequence-scale": sequences.scale,
    "replay-scale": episodes.scale,
    "replay-memory": replay_ids.memory,
    "shard-scale": corpora.scale,
    "composing-memory": composing.memory,
    "bounds": scale.bounds,
    "leaves": scale.by_leaves,
    "rows": scale.by_rows,
    "columns": scale.by_column,
    "share": share.shares,
    "larger": jobs.larger,
}


def run(name, write):
    if name in OTHERS:
        return OTHERS[name]()
    timed = [measure(job) for job in TIMED[name]()]
    if not timed:
        return "Not measured: the machine has no GPU."
    if name != "jobs":
        return report(timed)
    if write and kernels.IS_COMPILED:
        chart.draw(timed, DOCS / "speed.png")
    return summary.report(timed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", help=f"any of {', '.join(TIMED | OTHERS)}; default all"
    )
    parser.add_argument(
        "--write", action="store_true", help="update docs/performance.md and its chart"
    )
    options = parser.parse_args()
    for name in set(options.tables) - set(TIMED | OTHERS):
        parser.error(f"no table {name!r}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "9")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name in options.tables or TIMED | OTHERS:
        torch.manual_seed(0)
        text = run(name, options.write)
        print(f"\n## {name}\n\n{text}", flush=True)
        if options.write:
            page = DOCS / "performance.md"
            name += "" if kernels.IS_COMPILED else "-in-numpy"
            block = rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)"
            updated = re.sub(
                block, lambda m, text=text: f"{m[1]}{text}\n{m[2]}", page.read_text("utf-8")
            )
            page.write_text(updated, "utf-8")


if __name__ == "__main__":
    main()
