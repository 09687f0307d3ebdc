"""Working out a replay buffer's keys, dtypes and shapes from its first step, or from `like`.

The result is a *template*: a batch with no rows, which looks like the buffer's samples.
"""

from dataclasses import dataclass, field
from typing import Any, Final

import torch
from torch import Size, Tensor

from ..._arrays.backend import is_numeric
from ..._arrays.dtypes import default_dtype, family, is_number, numbers_dtype, torch_dtype
from ..._arrays.torch_private import is_jagged
from ..._join.filters import matcher, paths_in
from ..._kinds.constant import NONE, Const
from ..._kinds.ragged.array import Ragged
from ..._tree.coerce import coerce
from ..._tree.errors import MAX_DEPTH, add_path, too_deep
from ..._tree.node import Node, Path, build_like, untyped
from ..._tree.structs import build_struct, is_struct, struct_type
from ..._tree.values import entries_of, has_keys, is_mapping, is_none, unwrap
from ..._typed.rules import as_class
from .object_stores import detached_copy, ragged_model
from .settings import Settings
from .stores import as_array

NO_STEPS: Final = Size([0])


@dataclass
class Template:
    """What a buffer stores.

    Attributes:
        batch: A batch of size `(0,)` with the buffer's entries.
        guesses: The entries whose dtype was guessed from a Python int or an empty list.
    """

    batch: Node
    guesses: set[Path] = field(default_factory=set)


def infer_template(
    rows: object, lead: Size, settings: Settings, cls: type[Node] | None = None
) -> Template:
    """Return the template for `rows`, whose entries start with `lead`. `cls` is a typed class."""
    cls = cls or (type(rows) if isinstance(rows, Node) else Node._untyped)
    inference = _Inference(lead, settings, cls)
    batch = inference.node(rows if cls._schema is None else cls._schema.with_constants(rows), ())
    for patterns in (inference.as_list, inference.as_ragged):
        patterns.warn_of_mistakes(lambda: paths_in(rows))
    if cls._schema is not None:  # which may be promised an integer
        inference.guesses &= set(inference.declared_ragged)
    return Template(as_class(cls, untyped(batch._data, NO_STEPS), "joined"), inference.guesses)


class _Inference:
    """One walk over a first step.

    Attributes:
        as_list: Matches the entries that hold an object for each row.
        as_ragged: Matches the entries whose rows differ in length.
        declared_ragged: The `Ragged` fields of the typed class.
        guesses: Collects `Template.guesses`.
    """

    def __init__(self, lead: Size, settings: Settings, cls: type[Node]) -> None:
        self._lead, self._dtype, self._is_typed = lead, settings.dtype, cls._schema is not None
        self.as_list = matcher("as_list", settings.as_list)
        self.as_ragged = matcher("as_ragged", settings.as_ragged)
        self.declared_ragged = () if cls._schema is None else cls._schema.ragged_paths()
        self.guesses: set[Path] = set()

    def node(self, value: object, path: Path) -> Node:
        """Return the template of a mapping or a structure."""
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        data = {}
        is_typed = self._is_typed or (isinstance(value, Node) and value._schema is not None)
        for key, member in entries_of(value).items():
            try:
                is_absent = is_typed and is_none(member)
                data[key] = NONE if is_absent else self._entry(member, (*path, key))
            except (TypeError, ValueError) as error:
                raise add_path(error, key) from None
        if is_struct(value):
            return build_struct(struct_type(value), data, NO_STEPS)
        if isinstance(value, Node):
            return build_like(value, data, NO_STEPS, nested=True)
        return untyped(data, NO_STEPS, nested=True)

    def _entry(self, value: object, path: Path) -> object:
        if self.as_list.matches(path):
            return coerce([], NO_STEPS)
        if type(value) is Const and not is_none(value):
            return detached_copy(value)
        is_named = self.as_ragged.matches(path) or path in self.declared_ragged
        if is_mapping(value) or (has_keys(value) and not is_named):
            return self.node(value, path)
        if is_named or isinstance(unwrap(value), Ragged) or is_jagged(unwrap(value)):
            if (model := ragged_model(value, self._lead, self._dtype)) is None:
                self.guesses.add(path)
            return Ragged([]) if model is None else model
        dense = self._dense(unwrap(value), path)
        return coerce([], NO_STEPS) if dense is None else dense

    def _dense(self, value: Any, path: Path) -> Tensor | None:
        """Return a tensor with no rows for numbers and numeric arrays, and None for all else."""
        first = value
        shape: tuple[int, ...]
        while isinstance(first, list) and first:
            first = first[0]
        if is_number(value):
            dtype, shape = numbers_dtype({type(value)}), ()
        elif (is_number(first) or is_numeric(first)) and is_numeric(array := as_array(value)):
            dtype, shape = torch_dtype(array.dtype), array.shape[len(self._lead) :]
            if type(first) in (int, float, complex):
                dtype = default_dtype(family(dtype) or 0)
        else:
            return None
        if type(first) is int and dtype is torch.int64:
            self.guesses.add(path)
        dtype = self._dtype if self._dtype is not None and dtype.is_floating_point else dtype
        return torch.empty((0, *shape), dtype=dtype, device="cpu")
