"""The common operations, on tensors and on ndarrays."""

import copy
from functools import partial

import numpy as np
import optree
import torch
import treetensor.numpy as tnp
import treetensor.torch as ttorch
from tensordict import TensorDict
from tianshou.data import Batch

from tdict import NestedBatch

from .data import ROWS, flat, mapped, nested
from .timing import FLOOR, OURS, Job


def _set(container, index, value):
    container[index] = value


def _set_each(leaves, index, row):
    for key, leaf in leaves.items():
        leaf[index] = row[key]


def _indexing(name, index, plain, holders, floor, tree_index=None):
    contenders = {peer: (lambda h=holder: h[index]) for peer, holder in holders.items()}
    # optree is given the same once-only conversion that a careful user would write.
    convert = tree_index or (lambda: index)

    def with_optree():
        rows = convert()
        return optree.tree_map(lambda x: x[rows], plain)

    return Job(name, {**contenders, "optree": with_optree, FLOOR: floor})


def _joins(plain, make, stack, cat, peer_stack, peer_cat):
    samples = [mapped(lambda x, i=i: x[i, ...], plain) for i in range(ROWS)]
    parts = [mapped(lambda x, i=i: x[i : i + 32], plain) for i in range(0, ROWS, 32)]
    for name, items, size, join, peer_joins in (
        ("`stack` of 256 rows", samples, (), stack, peer_stack),
        ("`cat` of 8 batches", parts, (32,), cat, peer_cat),
    ):
        contenders = {}
        for peer, peer_join in peer_joins.items():
            held = [make[peer](item, size) for item in items]
            contenders[peer] = lambda f=peer_join, held=held: f(held)
        flats = [flat(item) for item in items]
        contenders["optree"] = lambda f=join, x=items: optree.tree_map(lambda *xs: f(xs), *x)
        contenders[FLOOR] = lambda f=join, x=flats: {k: f([item[k] for item in x]) for k in x[0]}
        yield Job(name, contenders)


def tensors():
    plain = nested()
    leaves = flat(plain)
    make = {
        OURS: NestedBatch,
        "TensorDict": TensorDict,
        "tianshou": lambda data, size: Batch(data),
        "treetensor": lambda data, size: ttorch.Tensor(data),
    }
    holders = {peer: build(plain, (ROWS,)) for peer, build in make.items()}
    ours, td, tianshou, tree = holders.values()
    rows, mask, span = torch.randint(ROWS, (64,)), torch.rand(ROWS) < 0.5, slice(16, 80)
    listed = rows.tolist()

    def gather(index):
        return {key: leaf.index_select(0, index) for key, leaf in leaves.items()}

    def indexing(name, index, floor, tree_index=None):
        return _indexing(name, index, plain, holders, floor, tree_index)

    def as_tensor():
        return torch.from_numpy(np.array(listed))

    builders = {peer: (lambda build=build: build(plain, (ROWS,))) for peer, build in make.items()}
    del builders["treetensor"]  # it checks no batch size
    yield Job("construct, checked", builders)
    yield indexing("`b[i]`", 7, lambda: {k: x[7] for k, x in leaves.items()})
    yield indexing("`b[a:b]`", span, lambda: {k: x[span] for k, x in leaves.items()})
    yield indexing("`b[tensor of 64]`", rows, lambda: gather(rows))
    yield indexing("`b[list of 64]`", listed, lambda: gather(as_tensor()), as_tensor)
    yield indexing(
        "`b[mask]`", mask, lambda: gather(mask.nonzero()[:, 0]), lambda: mask.nonzero()[:, 0]
    )

    row = mapped(lambda x: x[3].clone(), plain)
    flat_row = flat(row)
    writers = {p: partial(_set, holders[p], 7, make[p](row, ())) for p in make}
    writers["optree"] = lambda: optree.tree_map_(lambda x, r: x.__setitem__(7, r), plain, row)
    yield Job(
        "`b[i] = row`",
        {**writers, FLOOR: lambda: _set_each(leaves, 7, flat_row)},
    )

    clones = {
        OURS: ours.clone,
        "TensorDict": td.clone,
        "tianshou": lambda: Batch(tianshou, copy=True),
        "treetensor": tree.clone,
        "optree": lambda: optree.tree_map(torch.Tensor.clone, plain),
        FLOOR: lambda: {key: leaf.clone() for key, leaf in leaves.items()},
    }
    yield Job("`clone`", clones)
    detach = torch.Tensor.detach
    maps = {
        OURS: lambda: ours.apply(detach),
        "TensorDict": lambda: td.apply(detach),
        "tianshou": lambda: tianshou.apply_values_transform(detach),
        "treetensor": lambda: tree.map(detach),
        "optree": lambda: optree.tree_map(detach, plain),
        FLOOR: lambda: {key: detach(leaf) for key, leaf in leaves.items()},
    }
    yield Job("`apply(detach)`", maps)

    stacks = dict(
        zip(make, (NestedBatch.stack, torch.stack, Batch.stack, ttorch.stack), strict=True)
    )
    cats = dict(zip(make, (NestedBatch.cat, torch.cat, Batch.cat, ttorch.cat), strict=True))
    yield from _joins(plain, make, torch.stack, torch.cat, stacks, cats)

    def unbind_with_optree():
        found, spec = optree.tree_flatten(plain)
        return [spec.unflatten(row) for row in zip(*[x.unbind() for x in found], strict=True)]

    unbinds = {
        OURS: ours.unbind,
        "TensorDict": lambda: td.unbind(0),
        "tianshou": lambda: list(tianshou),
        "optree": unbind_with_optree,
        FLOOR: lambda: list(zip(*[leaf.unbind() for leaf in leaves.values()], strict=True)),
    }
    yield Job("`unbind`", unbinds)

    frames = {"frames": torch.randint(255, (5000, 4, 84, 84), dtype=torch.uint8)}
    picks = torch.randint(5000, (256,))
    yield _indexing(
        "256 of 5,000 frames",
        picks,
        frames,
        {peer: build(frames, (5000,)) for peer, build in make.items()},
        lambda: frames["frames"].index_select(0, picks),
    )


def copies():
    plain = nested()
    contenders = {
        OURS: NestedBatch(plain).clone,
        "`copy.deepcopy` of the dict": lambda: copy.deepcopy(plain),
    }
    yield Job("`clone`", contenders)


def ndarrays():
    plain = mapped(torch.Tensor.numpy, nested())
    leaves = flat(plain)
    make = {
        OURS: NestedBatch,
        "tianshou": lambda data, size: Batch(data),
        "treetensor": lambda data, size: tnp.ndarray(data),
    }
    holders = {peer: build(plain, (ROWS,)) for peer, build in make.items()}
    rows, span = np.random.default_rng(0).integers(ROWS, size=64), slice(16, 80)
    yield Job(
        "construct, checked",
        {
            p: (lambda build=build: build(plain, (ROWS,)))
            for p, build in make.items()
            if p != "treetensor"
        },
    )
    for name, index, floor in (
        ("`b[i]`", 7, lambda: {k: x[7, ...] for k, x in leaves.items()}),
        ("`b[a:b]`", span, lambda: {k: x[span] for k, x in leaves.items()}),
        ("`b[array of 64]`", rows, lambda: {k: x.take(rows, 0) for k, x in leaves.items()}),
    ):
        yield _indexing(name, index, plain, holders, floor)
    row = mapped(lambda x: x[3, ...].copy(), plain)
    flat_row = flat(row)
    writers = {p: partial(_set, holders[p], 7, make[p](row, ())) for p in make}
    writers["optree"] = lambda: optree.tree_map_(lambda x, r: x.__setitem__(7, r), plain, row)
    yield Job("`b[i] = row`", {**writers, FLOOR: lambda: _set_each(leaves, 7, flat_row)})
    clones = {
        OURS: holders[OURS].clone,
        "tianshou": lambda: Batch(holders["tianshou"], copy=True),
        "treetensor": holders["treetensor"].copy,
        "optree": lambda: optree.tree_map(np.ndarray.copy, plain),
        FLOOR: lambda: {key: leaf.copy() for key, leaf in leaves.items()},
    }
    yield Job("`clone`", clones)
    stacks = dict(zip(make, (NestedBatch.stack, Batch.stack, tnp.stack), strict=True))
    cats = dict(zip(make, (NestedBatch.cat, Batch.cat, tnp.concatenate), strict=True))
    yield from _joins(plain, make, np.array, np.concatenate, stacks, cats)
