"""A design that tdict does not use: rows whose views are made only when they are read."""

import torch

from tdict import NestedBatch

from .data import nested
from .timing import OURS, Job


class LazyRow:
    """The least that such a row must do: remember the entries as they are, and the grad mode."""

    __slots__ = ("entries", "grad", "index", "views")

    def __init__(self, tree, index, grad):
        self.entries = entries = tree.copy()
        self.index, self.grad, self.views = index, grad, {}
        for key, value in entries.items():
            if type(value) is dict:
                self.views[key] = LazyRow(value, index, grad)

    def __getitem__(self, key):
        view = self.views.get(key)
        if view is None:
            if torch.is_grad_enabled() == self.grad:
                view = self.entries[key][self.index]
            else:
                with torch.set_grad_enabled(self.grad):
                    view = self.entries[key][self.index]
            self.views[key] = view
        return view


def _read_all(row, tree):
    for key, value in tree.items():
        entry = row[key]
        if type(value) is dict:
            _read_all(entry, value)


def jobs():
    tree = nested()
    batch = NestedBatch(tree)

    def lazy():
        return LazyRow(tree, 7, torch.is_grad_enabled())

    def lazy_rows():
        return [LazyRow(tree, i, True) for i in range(len(batch.rows))]

    for name, ours, theirs in (
        ("`b[i]`, one leaf read", lambda: batch[7]["reward"], lambda: lazy()["reward"]),
        (
            "`b[i]`, every leaf read",
            lambda: _read_all(batch[7], tree),
            lambda: _read_all(lazy(), tree),
        ),
        ("`unbind`, no leaf read", batch.unbind, lazy_rows),
        (
            "`unbind`, every leaf read",
            lambda: [_read_all(row, tree) for row in batch.unbind()],
            lambda: [_read_all(row, tree) for row in lazy_rows()],
        ),
    ):
        yield Job(name, {OURS: ours, "deferred views": theirs})
