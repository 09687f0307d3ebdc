"""Post-training data flow: repeat prompts, order them by length, send them in shards, and join.

Each contender returns the function to time, which starts and ends in the library's own container.
"""

import pickle

import datasets
import numpy as np
import pyarrow as pa
import torch
from tensordict import TensorDict

from tdict import NestedBatch

from ..ragged import as_arrow, as_jagged, as_ragged, element_indices, entries
from ..timing import BY_HAND, OURS, Job

REPEATS, SHARDS = 4, 8


def _send(shard):
    return pickle.loads(pickle.dumps(shard, protocol=5))  # the fastest for NumPy and Arrow


def _as_table(lengths, values, reward):
    return as_arrow(lengths, values).append_column("reward", [reward.numpy()])


def with_tdict(lengths, values, reward, order):
    batch = NestedBatch(as_ragged(lengths, values), reward=reward)

    def run():
        ordered = batch.repeat_interleave(REPEATS)[order]
        return torch.cat([_send(shard) for shard in ordered.chunk(SHARDS)])

    return run


def with_tensordict(lengths, values, reward, order):
    batch = TensorDict({**as_jagged(lengths, values), "reward": reward}, [len(reward)])

    def run():
        # torch has no repeat_interleave for a jagged tensor.
        repeated = batch[torch.arange(len(batch)).repeat_interleave(REPEATS)]
        return torch.cat([_send(shard) for shard in repeated[order].chunk(SHARDS)])

    return run


def with_pyarrow(lengths, values, reward, order):
    table, order = _as_table(lengths, values, reward), order.numpy()
    (batch,) = table.to_batches()

    def run():
        repeated = batch.take(np.arange(len(batch)).repeat(REPEATS))
        # One take for each shard, because a pickled slice would carry the whole table.
        shards = (repeated.take(rows) for rows in order.reshape(SHARDS, -1))
        return pa.Table.from_batches([_send(shard) for shard in shards])

    return run


def with_datasets(lengths, values, reward, order):
    table, order = _as_table(lengths, values, reward), order.numpy()
    dataset = datasets.Dataset(table).with_format("arrow")

    def run():
        # `select` would also compose the two indices without copying rows, but is slower.
        ordered = np.arange(len(dataset)).repeat(REPEATS)[order]
        shards = (dataset[rows].combine_chunks() for rows in ordered.reshape(SHARDS, -1).tolist())
        return pa.concat_tables([_send(shard) for shard in shards])

    return run


def by_hand(lengths, values, reward, order):
    batch = {key: x.numpy() for key, x in {**values, "lengths": lengths, "reward": reward}.items()}
    order = order.numpy()

    def gather(batch, rows):
        lengths = batch["lengths"]
        elements = element_indices((lengths.cumsum() - lengths)[rows], lengths[rows])
        return {key: x.take(elements if key in values else rows) for key, x in batch.items()}

    def run():
        repeated = gather(batch, np.arange(len(reward)).repeat(REPEATS))
        shards = [_send(gather(repeated, rows)) for rows in order.reshape(SHARDS, -1)]
        return {key: np.concatenate([shard[key] for shard in shards]) for key in batch}

    return run


PEERS = {
    "TensorDict": with_tensordict,
    "pyarrow": with_pyarrow,
    "`datasets`": with_datasets,
    BY_HAND: by_hand,
}


def _as_lists(result, ragged_keys):
    """Return any contender's result as a dict of Python lists, with one item for each row."""
    if isinstance(result, pa.Table):
        return result.to_pydict()
    if type(result) is dict:
        ends = result["lengths"].cumsum()[:-1]
        result = result | {key: np.split(result[key], ends) for key in ragged_keys}
    return {key: [row.tolist() for row in result[key]] for key in (*ragged_keys, "reward")}


def post_training(scale, peers):
    lengths, values = entries(256 * scale)
    reward, order = torch.randn(len(lengths)), lengths.repeat_interleave(REPEATS).argsort()
    makers = {OURS: with_tdict} | (PEERS if peers else {})
    contenders = {name: make(lengths, values, reward, order) for name, make in makers.items()}

    prompts = {key: x.split(lengths.tolist()) for key, x in values.items()} | {"reward": reward}
    sources = (order // REPEATS).tolist()
    expected = {key: [rows[i].tolist() for i in sources] for key, rows in prompts.items()}
    for name, run in contenders.items():
        assert _as_lists(run(), values) == expected, name
    return Job("post-training data flow", contenders, rounds=21)
