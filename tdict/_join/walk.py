"""The walk that every join shares: matching the items' keys, level by level.

Plain samples are walked as they are, with no batch made of each one first.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter, countOf
from typing import Any, Final, Literal

import torch
from torch import Size

from .._core.admit import build_struct, entries_of
from .._core.errors import MAX_DEPTH, check_choice, locate, too_deep
from .._core.kinds import BATCH, KINDS, LEVELS, LIST, MAPPING, RECORD, STRUCT, describe
from .._core.node import NESTED, NO_ROWS, NONE, Entries, Node, Path, build
from .._core.structs import Struct, same_struct_type

KeyMode = Literal["same", "intersect", "union"]
_STRINGS: Final = frozenset((str,))
_data_of: Final = attrgetter("_data")
KEY_MODES: Final = ("same", "intersect", "union")


def types_of(values: Sequence[Any]) -> set[type]:
    return set(map(type, values))


def all_alike(shapes: Sequence[Any]) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return all(shape == shapes[0] for shape in shapes)
    return shapes.count(shapes[0]) == len(shapes)


def first_unlike(features: Sequence[Any]) -> int:
    """The position of the first item that differs from item 0."""
    return next(i for i, feature in enumerate(features) if feature != features[0])


def struct_type(value: Any) -> type:
    return value._role if isinstance(value, Struct) else type(value)


def as_samples(
    items: Sequence[Any], names: Sequence[str] | None
) -> tuple[Sequence[Any], set[type]]:
    """The items as batches and mappings, and their types."""
    if not items:
        raise ValueError("cannot join no items. Pass at least one, or use new_zeros(0) on a sample")
    types = types_of(items)
    if names is None and all(KINDS[cls] in (BATCH, MAPPING) for cls in types):
        return items, types
    if names is not None and (isinstance(names, str) or len(set(names)) != len(names)):
        raise ValueError(f"expected names to be a sequence of distinct keys, got {names!r}")
    samples = [_as_sample(item, i, names) for i, item in enumerate(items)]
    return samples, types_of(samples)


def _as_sample(item: Any, position: int, names: Sequence[str] | None) -> Any:
    kind = KINDS[type(item)]
    if kind in (BATCH, MAPPING):
        return item
    if names is not None and (kind == LIST or isinstance(item, tuple)):
        if len(item) != len(names):
            raise ValueError(
                f"expected {len(names)} values, for names {list(names)}, but item {position} has "
                f"{len(item)}. Give one name for each value"
            )
        return dict(zip(names, item, strict=True))
    if kind == RECORD and type(item) is not tuple:
        return entries_of(item)
    raise TypeError(
        f"expected batches, mappings, namedtuples or dataclasses, but item {position} is "
        f"{describe(item)}. Plain tuples need names=[...] for their keys"
    )


class Joiner:
    """Joins the values that the items hold under one key. Subclasses say how leaves join."""

    noun = "item"
    takes_samples = False  # whether an item's own batch size is ignored
    # By the type of the first value, a quick way to join. It gives None where it does not apply.
    shortcuts: Mapping[type, Callable[[Any, list[Any]], Any]] = {}

    def __init__(self, key_mode: KeyMode) -> None:
        check_choice("key_mode", key_mode, KEY_MODES)
        self.key_mode = key_mode

    def joined_shape(self, shapes: list[Size]) -> Size:
        raise NotImplementedError

    def join_leaves(
        self, values: Sequence[Any], types: set[type], shapes: list[Size], path: Path
    ) -> Any:
        raise NotImplementedError

    def is_level(self, values: Sequence[Any], kinds: Collection[str], path: Path) -> bool:
        return LEVELS.issuperset(kinds)

    def join(self, values: Sequence[Any], shapes: list[Size], path: Path) -> Any:
        types = types_of(values)
        if self.is_level(values, {KINDS[cls] for cls in types}, path):
            return self.join_level(values, types, path, shapes)
        return self.join_leaves(values, types, shapes, path)

    def unpack(
        self, levels: Sequence[Any], types: set[type]
    ) -> tuple[Sequence[Entries], list[Size]]:
        """Each level's entries, and its batch size."""
        if types == {dict} and all(type(key) is str for key in levels[0]):
            return levels, [NO_ROWS] * len(levels)
        if all(KINDS[cls] == BATCH for cls in types):
            return [level._data for level in levels], [level._shape for level in levels]
        shapes = [level._shape if isinstance(level, Node) else NO_ROWS for level in levels]
        return [entries_of(level) for level in levels], shapes

    def join_level(
        self,
        levels: Sequence[Any],
        types: set[type],
        path: Path = (),
        outer: list[Size] | None = None,
    ) -> Node:
        """`outer` is the batch sizes of the levels above, if there are any."""
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        is_struct = any(KINDS[cls] not in (BATCH, MAPPING) for cls in types)
        entries, shapes = self.unpack(levels, types)
        if outer and not self.takes_samples and len(outer[0]) in map(len, shapes):
            shapes = outer  # a level keeps extra batch dimensions only if it has them in all items
        if is_struct:
            self._check_structs(levels, entries)
        shape = self.joined_shape(shapes)
        data = self._join_entries(entries, shapes, shape, path)
        first = levels[0]
        if is_struct:
            assert data is not None
            return build_struct(struct_type(first), data, shape)
        keeps_class = data is not None and len(types) == 1 and isinstance(first, Node)
        if data is None:
            data = self._join_entries(self._match_keys(entries), shapes, shape, path) or {}
        cls = type(first) if keeps_class else Node._plain
        return build(cls, data, shape, NESTED if outer else None)

    def _join_entries(
        self, entries: Sequence[Entries], shapes: list[Size], shape: Size, path: Path
    ) -> Entries | None:
        """None unless all the items have the same keys. This is the hot loop of every join."""
        data = entries[0].copy()
        if sum(map(len, entries)) != len(data) * len(entries):
            return None
        try:
            for key in data:
                data[key] = [level[key] for level in entries]
        except KeyError:
            return None
        shortcuts = self.shortcuts
        for key, values in data.items():
            try:
                cls, joined = type(values[0]), None
                if cls in shortcuts:
                    joined = shortcuts[cls](self, values)
                elif shortcuts and (cls is dict or KINDS[cls] == BATCH):
                    joined = self._join_alike_levels(values, shapes, shape, (*path, key))
                data[key] = self.join(values, shapes, (*path, key)) if joined is None else joined
            except Exception as error:
                locate(error, key)
                raise
        return data

    def _join_alike_levels(
        self, levels: list[Any], shapes: list[Size], shape: Size, path: Path
    ) -> Node | None:
        """A shortcut for levels of one class, with the same keys and no extra dimensions."""
        cls = type(levels[0])
        if countOf(map(type, levels), cls) != len(levels) or len(path) >= MAX_DEPTH:
            return None
        if cls is dict:
            if not _STRINGS.issuperset(map(type, levels[0])):
                return None
            cls = Node._plain
        elif self.takes_samples or levels[0]._shape != shapes[0]:
            return None
        else:
            levels = list(map(_data_of, levels))
        data = self._join_entries(levels, shapes, shape, path)
        return None if data is None else build(cls, data, shape, NESTED)

    def _check_structs(self, levels: Sequence[Any], entries: Sequence[Entries]) -> None:
        first, size = struct_type(levels[0]), len(entries[0])
        for i, level in enumerate(levels):
            is_struct = KINDS[type(level)] in (STRUCT, RECORD, LIST)
            cls = struct_type(level)
            alike = is_struct and (first is cls or same_struct_type(first, cls))
            if (i and not alike) or entries[i].keys() != entries[0].keys():
                raise ValueError(
                    f"expected one structure in all {self.noun}s, but {self.noun} 0 has a "
                    f"{first.__name__} of {size} and {self.noun} {i} has a {cls.__name__} of "
                    f"{len(entries[i])}. Make them alike, or use lists for ragged data"
                )

    def _match_keys(self, given: Sequence[Entries]) -> list[Entries]:
        """The items' entries, cut down or filled out to one set of keys."""
        entries = [entries_of(level) for level in given]
        keys = []
        for key in {key: None for level in entries for key in level}:
            present = [key in level for level in entries]
            if self.key_mode == "union" or all(present):
                keys.append(key)
            elif self.key_mode == "same":
                message = (
                    f"{self.noun} {present.index(True)} has this key but {self.noun} "
                    f"{present.index(False)} does not. Give them the same keys, or pass "
                    'key_mode="intersect" or "union"'
                )
                raise locate(KeyMismatchError(message), key)
        return [{key: level.get(key, NONE) for key in keys} for level in entries]


class KeyMismatchError(ValueError, KeyError):
    """Items differ in their keys: a wrong structure to one caller, a missing key to another."""

    __str__ = BaseException.__str__
