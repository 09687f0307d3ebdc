"""Writing rows in place. Everything is checked and converted before anything is written."""

from collections.abc import Sequence

import numpy as np

from .._arrays.backend import is_array
from .._tree.commit import commit
from .._tree.copy_on_write import copy_on_write
from .._tree.errors import add_path, suggest
from .._tree.index import parse_index
from .._tree.node import Entries, Node, Path, Struct
from .._tree.stored_kind import STORED
from .._tree.structs import flatten_struct, is_registered, struct_type
from .._tree.values import describe, entries_of, has_keys, holds_rows, is_mapping, read_table_column
from .._tree.walk import find
from .._tree.write_plan import Lengths, Write
from .write_one import write_one_row


def write_rows(
    node: Node,
    index: object,
    value: object,
    *,
    partial: bool = False,
    path: Path = (),
    lengths: Lengths = "same",
) -> None:
    """Do `node[index] = value`, writing either all the entries or none.

    Args:
        node: The batch to write into.
        index: Any index of rows.
        value: A batch or mapping, or with `path` the value for that one entry.
        partial: Whether `value` may leave keys out.
        path: The path of the only entry to write, or `()` for the whole batch.
        lengths: Whether ragged rows must keep their lengths. `Write.lengths` explains the choices.
    """
    if type(index) is not int or path or not write_one_row(node, index, value):
        commit(plan_write(node, index, value, partial, path, lengths))


def plan_write(
    node: Node,
    index: object,
    value: object,
    partial: bool = False,
    path: Path = (),
    lengths: Lengths = "same",
) -> Write:
    """Check and cast `value`, and return the `Write` for `commit`. Arguments as in `write_rows`.

    No row is written yet, but copy on write has already happened for the target leaves.
    """
    write = Write(parse_index(node, index))
    write.lengths = lengths
    if isinstance(value, Node) and is_mapping(value) and write.shape:
        write.only_rows, write.saw_sample = bool(value._shape), not value._shape
    # Arrays are planned first: their shapes decide whether a list means one cell or several rows.
    arrays: list[_Entry] = []
    lists: list[_Entry] = []
    parent, from_batch = find(node, path[:-1]), isinstance(value, Node)
    _pair_up(parent, path, value, partial, from_batch, bool(write.shape), (arrays, lists))
    copy_on_write([(parent, path[-1]) for parent, path, _, _ in arrays + lists])
    for parent, write.path, new, write.from_batch in arrays + lists:
        try:
            target = parent._data[write.path[-1]]
            STORED[type(target)].plan_write(target, new, write)
        except Exception as error:
            add_path(error, *write.path)
            raise
    if write.filled is not None:
        _check_fill(write, index)
    return write


def _check_fill(write: Write, index: object) -> None:
    """Raise if an entry seems to have been given one row by mistake, where it needs several.

    A whole sample may fill several rows, except in a new row. A number may fill rows that a slice
    or a mask selects, as in `batch[done] = {"obs": first_observations, "reward": 0.0}`.
    """
    if write.lengths == "new":
        path = write.filled
        found = f"the new row has shape {tuple(write.shape)}, and one value fills it all"
    elif write.saw_rows or write.saw_ragged_rows:
        is_one_step = isinstance(index, (int, np.integer))
        path = write.filled if is_one_step else write.filled_by_array
        found = "one value fills all the selected rows, while other entries have one for each"
    else:
        return
    if path is not None:
        fix = "Give a value for each place, or wrap this one in Const"
        raise add_path(ValueError(f"{found}. {fix}"), *path)


# A leaf's node and path, its new value, and whether the new value comes out of a batch.
_Entry = tuple[Node, Path, object, bool]


def _pair_up(
    parent: Node,
    path: Path,
    value: object,
    partial: bool,
    from_batch: bool,
    has_rows: bool,
    found: Sequence[list[_Entry]],
) -> None:
    """Match each leaf at or under `path` with its new value, and append the pair to `found`.

    Args:
        parent: The node that holds the entry `path[-1]`, or the batch itself if `path` is empty.
        path: The path of the entry that `value` is for.
        value: The new value.
        partial: Whether `value` may leave keys out.
        from_batch: Whether `value` comes out of a batch.
        has_rows: Whether the index leaves any batch dimension, so that a table column means rows.
        found: Two lists: the first for array leaves, and the second for all other leaves.
    """
    node = parent._data[path[-1]] if path else parent
    value = read_table_column(value) if has_rows else value
    if not isinstance(node, Node):
        return found[not is_array(node)].append((parent, path, value, from_batch))
    try:
        sources = _entries_for(node, value)
        if sources.keys() != node._data.keys():
            _check_keys(node._data, sources, partial)
    except Exception as error:
        add_path(error, *path)
        raise
    from_batch = from_batch or isinstance(value, Node)
    for key, new in sources.items():
        _pair_up(node, (*path, key), new, partial, from_batch, has_rows, found)


def _entries_for(node: Node, value: object) -> Entries:
    """Return the entries of `value` by the keys of `node`. A structure also takes a sequence."""
    if isinstance(node, Struct) and is_registered(node._type) and not is_mapping(value):
        if struct_type(value) is not node._type:
            raise TypeError(
                f"expected a {node._type.__name__}, got {describe(value)}. Replace the whole "
                "entry, or keep a list"
            )
        return value._data if isinstance(value, Node) else flatten_struct(value)
    if has_keys(value) and type(value) is not tuple:
        return entries_of(value)
    if isinstance(node, Struct) and isinstance(value, Sequence) and not isinstance(value, str):
        if len(value) != len(node._data):
            raise ValueError(f"expected {len(node._data)} members, got {len(value)}")
        return dict(zip(node._data, value, strict=True))
    raise TypeError(
        f"expected a batch or mapping with the keys {list(node._data)}, got {describe(value)}. "
        "To write one entry, use batch.at[index][key] = value"
    )


def _check_keys(data: Entries, sources: Entries, partial: bool) -> None:
    """Raise KeyError for a key that `data` lacks, or for one with rows that `sources` lacks.

    With `partial`, `sources` may lack keys.
    """
    for key in sources:
        if key not in data:
            message = f"the batch has no such key, and a row write adds none. {suggest(key, data)}"
            if not data:
                message += ". For a dict whose keys come and go, store a list with one in each row"
            raise add_path(KeyError(message), key)
    for key, value in () if partial else data.items():
        if key not in sources and holds_rows(value):
            message = (
                "the value lacks this key. Add it, or to change only some entries "
                "of a row that exists, use batch.at[index].update()"
            )
            raise add_path(KeyError(message), key)
