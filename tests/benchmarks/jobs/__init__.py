"""Whole jobs: tdict, every library here that does the job, and hand-written NumPy or torch.

Each job is a function of `scale` and `peers` that returns a `Job`. The function checks that every
contender gives the right data. With `peers=False` it sets up tdict alone.
"""

from ..scale import cost
from ..timing import OURS, table
from .corpus import corpus_epoch
from .episodes import prioritized, sequences
from .post_training import post_training
from .replay import off_policy, write_a_step
from .rollout import on_policy
from .shards import shard_reads
from .summary import machine
from .workers import through_workers

JOBS = [write_a_step, off_policy, prioritized, sequences, on_policy, post_training]
JOBS += [corpus_epoch, shard_reads, through_workers]


def jobs():
    return (make(scale=1, peers=True) for make in JOBS)


def larger():
    def cell(job):
        return cost(job.contenders[OURS], job.per)

    def row(make):
        job = make(scale=1, peers=False)
        return [job.name, cell(job), cell(make(scale=10, peers=False))]

    costs = table(["Job", "The job's size", "Ten times the size"], map(row, JOBS))
    return f"{costs}\n\n{machine()}"
