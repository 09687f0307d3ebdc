"""Every operation, on every kind of value, in plain and typed batches, on the host and on a GPU.

A kind is one line in the oracle's tables. An operation is one line in the tables here.
"""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from tdict import NestedBatch
from tdict._tree.sharing import convert

from ..support.oracle import DISTRIBUTIONS, EVERYTHING, RAGGED, assert_rows, make, numbers

KINDS = EVERYTHING | {name: name for name in RAGGED | DISTRIBUTIONS}
KINDS["registered"] = ("span", "float32", "names")
SHAPE = (3, 2)
MASK = torch.tensor([[True, False], [False, False], [True, True]])


def typed_class(key):
    hint = type(make({"x": KINDS[key]}, numbers(3))["x"])
    name = f"Typed{list(KINDS).index(key)}"
    members = {"__annotations__": {"id": torch.Tensor, "x": hint}, "__module__": __name__}
    return globals().setdefault(name, type(name, (NestedBatch,), members))  # for pickle to find


TYPED = {key: typed_class(key) for key in KINDS}


class Subject:
    """Batches of one kind of value beside a tensor of row numbers."""

    def __init__(self, key, is_typed, device):
        self.device = device
        self.cls = TYPED[key] if is_typed else NestedBatch
        self.recipe = {"id": "int64", "x": KINDS[key]}

    def make(self, ids):
        if not ids.ndim:
            return self.make(ids[None])[0]
        return self.cls.from_dict(moved(make(self.recipe, ids), self.device), ids.shape)

    def check(self, batch, ids, cls=None):
        assert type(batch) is (cls or self.cls)
        assert batch.device.type == self.device
        assert_rows(batch, self.recipe, ids)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(
    params=[(k, t) for k in KINDS for t in (False, True)], ids=lambda p: p[0] + "-typed" * p[1]
)
def subject(request, device):
    return Subject(*request.param, device)


def same(ids):
    return ids


def both(operation):
    return operation, operation


def grown(batch):
    result = type(batch).cat([batch[:1]])
    result.append(batch[1])
    result.extend(batch[2:])
    return result


def moved(batch, device):
    return convert(batch, lambda x: x.to(device) if torch.is_tensor(x) else x)


def sent(batch):
    """A process cannot open the GPU memory that it has sent itself, so this goes by the host."""
    return moved(pickle.loads(ForkingPickler.dumps(moved(batch, "cpu"))), batch.device).clone()


# Each is what happens to the batch, and what happens to its row numbers.
VIEWS = {
    "int": both(lambda b: b[1]),
    "slice": both(lambda b: b[1:]),
    "step": both(lambda b: b[::2]),
    "tuple": both(lambda b: b[None, 1:, -1]),
    "one row": both(lambda b: b[2, 1]),
    "view of a view": both(lambda b: b[1:][1][1:]),
    "unbind": both(lambda b: b.unbind(1)[1]),
    "split": both(lambda b: b.split(2)[1]),
    "chunk": both(lambda b: b.chunk(2, 1)[0]),
    "reshape": both(lambda b: b.reshape(2, 3)),
    "view": both(lambda b: b.view(6)),
    "unsqueeze": both(lambda b: b.unsqueeze(1)),
    "squeeze": both(lambda b: b[:1].squeeze()),
    "transpose": both(lambda b: b.transpose(0, 1)),
    "rows": (lambda b: b.rows[2], lambda ids: ids[2]),
    "minibatches": (lambda b: next(b.minibatches(2)), lambda ids: ids[:2]),
    "copy": (lambda b: b.copy(), same),
    "merged": (lambda b: b | b.select("x"), same),
    "rebuilt": (lambda b: type(b)(b, b.batch_size), same),
    "resized": (lambda b: b.with_batch_size(3).with_batch_size(SHAPE), same),
    "detach": (lambda b: b.detach(), same),
    "apply with no change": (lambda b: b.apply(same), same),
}
COPIES = {
    "list": both(lambda b: b[[2, 0, 2]]),
    "tensor": both(lambda b: b[torch.tensor([1, 1])]),
    "mask": both(lambda b: b[MASK]),
    "two arrays": both(lambda b: b[[0, 2], [1, 0]]),
    "backwards": (lambda b: b[::-1], lambda ids: ids.flip(0)),
    "gather": both(lambda b: b.gather(1, MASK.long())),
    "repeat": both(lambda b: b.repeat(1, 2)),
    "repeat_interleave": both(lambda b: b.repeat_interleave(2, 0)),
    "reshape that copies": both(lambda b: b.transpose(0, 1).reshape(6)),
    "expand": both(lambda b: b[0].expand(2, 2).contiguous().clone()),
    "stack": both(lambda b: torch.stack([b[2], b[0]], 1)),
    "stack of samples": both(lambda b: torch.stack([b[2, 0], b[0, 1]])),
    "cat": both(lambda b: torch.cat([b, b[:1]])),
    "where": both(lambda b: torch.where(MASK, b, b[[2, 1, 0]])),
    "pad_stack": (lambda b: type(b).pad_stack([b, b], mask_key=None)[1], same),
    "clone": both(lambda b: b.clone()),
    "deepcopy": both(copy.deepcopy),
    "pack": (lambda b: b.pack(), same),
    "growth": (grown, same),
    "with_rows": (lambda b: b.with_rows(0, {"id": b["id"][0]}), same),
    "with_rows of all": (lambda b: b.with_rows(0, b[1]), lambda ids: ids[[1, 1, 2]]),
    "pickle": both(lambda b: pickle.loads(pickle.dumps(b[1:]))),
    "to a process": (sent, same),
    "pytree": (lambda b: pytree.tree_map(same, b).clone(), same),
}


def write_each_side(subject, operation, on_ids, is_view):
    ids = numbers(*SHAPE)
    batch = subject.make(ids)
    result, result_ids = operation(batch), on_ids(ids) if is_view else on_ids(ids).clone()
    subject.check(result, result_ids)
    for start, (target, target_ids) in enumerate([(result, result_ids), (batch, ids)] * 2, 1):
        new = target_ids + 6 * start  # ragged rows keep their lengths
        target[...] = subject.make(new)
        target_ids[...] = new
        subject.check(batch, ids)
        subject.check(result, result_ids)


@pytest.mark.parametrize("name", VIEWS)
def test_a_write_shows_on_both_sides_of_a_view(subject, name):
    values = [value for _, value in subject.make(numbers(*SHAPE)).leaves()]
    has_tensor_cells = any(type(v) is list and torch.is_tensor(v[0][0]) for v in values)
    # Converting the tensors in a list makes a new list, and so a copy.
    write_each_side(subject, *VIEWS[name], is_view=not (name == "detach" and has_tensor_cells))


@pytest.mark.parametrize("name", COPIES)
def test_a_write_stays_on_its_side_of_a_copy(subject, name):
    write_each_side(subject, *COPIES[name], is_view=False)


def test_a_write_to_the_source_comes_first(subject):
    batch = subject.make(numbers(*SHAPE))
    results = {name: operation(batch) for name, (operation, _) in COPIES.items()}
    batch[...] = subject.make(numbers(*SHAPE, start=60))
    for name, result in results.items():
        subject.check(result, COPIES[name][1](numbers(*SHAPE)))


@pytest.mark.parametrize("index", [1, (2, 0), slice(1, None), [2, 0], MASK], ids=str)
def test_writes(subject, index):
    ids = numbers(*SHAPE)
    batch, proxied = subject.make(ids), subject.make(ids)
    ids[index] = new = ids[index] + 60
    batch[index] = source = subject.make(new)
    proxied.at[index].update(source)
    source[...] = subject.make(new + 3)
    subject.check(batch, ids)
    subject.check(proxied, ids)


def test_key_operations(subject):
    ids = numbers(*SHAPE)
    batch = subject.make(ids)
    swap = {"id": "x", "x": "id"}
    results = [batch.select("id", "x"), batch.exclude(), batch.rename(swap).rename(swap)]
    batch[:] = subject.make(ids + 6)
    for result in results:
        subject.check(result, ids + 6, NestedBatch)


def test_blank_rows_can_be_filled(subject):
    batch = subject.make(numbers(*SHAPE))
    for blank in (batch.new_zeros(SHAPE), batch[:0].clone().resize_(3)):
        subject.check(blank.with_rows(slice(None), batch), numbers(*SHAPE))


def test_files(subject, tmp_path):
    subject.make(numbers(*SHAPE))[1:].save(tmp_path / "file")
    for mmap in (False, True):
        loaded = subject.cls.load(tmp_path / "file", mmap=mmap)
        subject.check(moved(loaded, subject.device), numbers(*SHAPE)[1:])


def test_conversions_keep_the_values(subject):
    def values(batch):
        found = []
        batch.apply(
            lambda x: (
                found.append((x.values() if getattr(x, "is_nested", False) else x).tolist()) or x
            )
        )
        return found

    batch = subject.make(numbers(*SHAPE))
    conversions = ["numpy", "to_torch", "cpu", "contiguous"]
    moves = [batch.to(torch.float64), batch.cpu().pack().to(subject.device), batch.pack().cpu()]
    for result in [*(getattr(batch, name)() for name in conversions), *moves]:
        assert (type(result), values(result)) == (subject.cls, values(batch))
    assert batch.to("meta").device.type == "meta"


def test_comparing_and_showing(subject):
    batch = subject.make(numbers(*SHAPE))
    assert batch == subject.make(numbers(*SHAPE)) != batch[[0, 0, 2]]
    assert batch.nbytes >= batch["id"].nbytes
    for shown in (batch, batch[0, 0]):
        assert "x:" in repr(shown)


def test_arithmetic(subject):
    def double(array):
        return array * array.dtype.type(2) if isinstance(array, np.ndarray) else array * 2

    batch = subject.make(numbers(*SHAPE))
    if subject.recipe["x"] == "bool":
        with pytest.raises(TypeError, match="'x'"):
            batch *= 2
        return subject.check(batch, numbers(*SHAPE))
    expected, gathered = batch.apply(double), batch[[0, 1, 2]]
    assert batch * 2 == expected
    view = batch[:]
    view *= (
        2 if subject.recipe["x"] in ("uint16", "ragged uint16") else np.full(SHAPE, 2)
    )  # torch cannot mix it
    assert batch.to_torch() == expected.to_torch()
    subject.check(gathered, numbers(*SHAPE))
