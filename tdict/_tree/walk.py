"""Recursive walks over a batch. They handle classes, nesting and the key paths in errors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Final

from numpy import ndarray
from torch import Size, Tensor

from .._arrays.backend import Array, Ndarray, is_numeric
from .errors import AtKey, add_path, missing_key, show_path
from .kind import Memo, Wanted
from .node import Entries, N, Node, Path, build_like, groups_of
from .rowmaps import RowMap
from .stored_kind import STORED
from .values import arrays_in, clone_value, describe, holds_rows

Leaf = Callable[[Any], object]


def rebuild(
    node: N,
    on_leaf: Leaf,
    on_tensor: Leaf | None = None,
    on_ndarray: Leaf | None = None,
    shape: Size | None = None,
    is_view: bool = False,
    nested: bool = False,
) -> N:
    """Return a new tree of nodes like `node`, with each leaf replaced by `on_leaf(leaf)`.

    Args:
        node: The batch. Each new node has the class of the node that it replaces.
        on_leaf: Gets each stored leaf, and returns the one to store. The result is not checked.
        on_tensor: A faster equivalent of `on_leaf` for exactly `torch.Tensor`.
        on_ndarray: A faster equivalent of `on_leaf` for exactly `np.ndarray`.
        shape: The result's batch size, if it changes. A nested batch that has more batch dimensions
            than `node` keeps its extra ones.
        is_view: Record the result as a view of `node`.
        nested: The result will be an entry of another node.
    """
    data, old_shape = node._data.copy(), node._shape
    for key, value in data.items():
        try:
            cls = type(value)
            if cls is Tensor and on_tensor is not None:
                data[key] = on_tensor(value)
            elif cls is ndarray and on_ndarray is not None:
                data[key] = on_ndarray(value)
            elif isinstance(value, Node):
                inner = shape
                if shape is not None and len(value._shape) > len(old_shape):
                    inner = shape + value._shape[len(old_shape) :]
                data[key] = rebuild(value, on_leaf, on_tensor, on_ndarray, inner, is_view, True)  # noqa: FBT003
            else:
                data[key] = on_leaf(value)
        except Exception as error:
            add_path(error, key)
            raise
    groups = groups_of(node) if is_view else ()
    return build_like(node, data, old_shape if shape is None else shape, nested, groups)


def rebuild_with(
    node: N,
    others: Sequence[object],
    on_leaf: Callable[[Path, Node, object, list[object]], object],
    shape: Size | None = None,
    path: Path = (),
) -> N:
    """Do as `rebuild` does, while walking `others`, which must have the same keys.

    The others may lack constants. Each leaf becomes `on_leaf(path, new_node, leaf, other_leaves)`.
    If `shape` is given, every new node gets that batch size.
    """
    partners = [_paired(node, other, position) for position, other in enumerate(others, 1)]
    result = build_like(node, {}, node._shape if shape is None else shape, bool(path))
    for key, value in node._data.items():
        with AtKey(key):
            paired = [partner.get(key, value) for partner in partners]
            if isinstance(value, Node):
                result._data[key] = rebuild_with(value, paired, on_leaf, shape, (*path, key))
            else:
                result._data[key] = on_leaf((*path, key), result, value, paired)
    return result


def _paired(node: Node, other: object, position: int) -> Entries:
    """Return the entries of argument number `position`, after matching its keys to `node`'s."""
    if not isinstance(other, Node):
        raise TypeError(f"expected a nested batch in argument {position}, got {describe(other)}")
    ours, theirs = node._data, other._data
    for key, value in (*ours.items(), *theirs.items()):
        if (key in ours) != (key in theirs) and holds_rows(value):
            problem = "lacks this key" if key in ours else "has this key, but the batch does not"
            message = f"argument {position} {problem}. Give both the same keys with select()"
            raise add_path(KeyError(message), key)
    return theirs


def nodes(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield the path and the node of `node` and of each node inside it, parents first."""
    yield path, node
    for key, value in node._data.items():
        if isinstance(value, Node):
            yield from nodes(value, (*path, key))


def leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and the stored value of each leaf, depth first."""
    for key, value in node._data.items():
        if isinstance(value, Node):
            yield from leaves(value, (*path, key))
        else:
            yield (*path, key), value


def replace_leaves(node: Node, new: Iterable[object]) -> None:
    """Replace the leaves of `node` in place by `new`, which is in the order of `leaves`."""
    for (path, _), value in zip(list(leaves(node)), new, strict=True):
        find(node, path[:-1])._data[path[-1]] = value


def _unchanged(value: object) -> object:
    return value


def shallow_copy(node: N, nested: bool = False) -> N:
    """Return a view that has new nodes and the same leaves."""
    return rebuild(node, _unchanged, _unchanged, is_view=True, nested=nested)


MISSING: Final[Any] = object()


def lookup(node: Node, path: Path) -> Any:
    """Return the stored value at `path`, or `MISSING`."""
    value: object = node
    for key in path:
        if not isinstance(value, Node) or key not in value._data:
            return MISSING
        value = value._data[key]
    return value


def find(node: Node, path: Path) -> Any:
    """Return the stored value at `path`, or raise a KeyError that names the missing key."""
    value = lookup(node, path)
    if value is not MISSING:
        return value
    if len(set(path)) > 1 and all(key in node._data for key in path):
        raise KeyError(
            f"no key {show_path(path)}: a tuple is a path into nested batches. For several "
            f"entries, pass a list, or write batch.select{path!r}"
        )
    depth = next(d for d in range(len(path)) if lookup(node, path[: d + 1]) is MISSING)
    parent = lookup(node, path[:depth])
    if isinstance(parent, Node):
        raise missing_key(path[: depth + 1], parent._data)
    found = f"{show_path(path[:depth])} is {describe(parent)}"
    raise KeyError(f"no key {show_path(path)}: {found}, which has no keys")


def _clone_ndarray(array: Ndarray) -> object:
    return clone_value(array) if array.dtype.hasobject else array.copy("K")


def clone_tree(node: N, memo: Memo | None = None, depth: int = 0) -> N:
    """Return a deep copy of `node`. See `Kind.clone` for `memo`."""
    if memo is None and not depth:
        return rebuild(node, clone_value, Tensor.clone, _clone_ndarray)
    return rebuild(node, partial(clone_value, memo=memo, depth=depth))


def move_rows(node: N, rows: RowMap) -> N:
    """Return a batch of the rows that `rows` picks, by applying it to every leaf."""

    def take(value: object) -> object:
        return STORED[type(value)].take(value, rows)

    try:
        return rebuild(node, take, rows.tensor, rows.array, rows.shape, rows.is_view)
    except RuntimeError:
        pass  # only a sparse tensor's kind can index it. Any other error is raised again below.
    return rebuild(node, take, None, None, rows.shape, rows.is_view)


def unbind_first(node: N, nested: bool = False) -> list[N]:
    """Return a view of each row of the first batch dimension."""
    data, shape = node._data, node._shape
    rows = [data.copy() for _ in range(shape[0])]
    for key, value in data.items():
        with AtKey(key):
            if isinstance(value, Node):
                parts: Iterable[object] = unbind_first(value, nested=True)
            else:
                parts = STORED[type(value)].unbind(value, shape)
        for row, part in zip(rows, parts, strict=True):
            row[key] = part
    rest, groups = shape[1:], groups_of(node)
    if node._is_struct or any(group.nodes is not None for group in groups):
        return [build_like(node, row, rest, nested, groups) for row in rows]
    views = list(map(object.__new__, repeat(type(node), len(rows))))
    for view, row in zip(views, rows, strict=True):  # `build_like`, inlined for speed
        view.__dict__.update(_data=row, _shape=rest, _groups=groups, _nested=nested)
    return views


def batch_arrays(node: Node, wanted: Wanted = is_numeric) -> list[Array]:
    """Return the `wanted` arrays of a batch, in the order in which `convert` visits them."""
    found: list[Array] = []
    for path, value in leaves(node):
        with AtKey(*path):
            found += [value] if wanted(value) else arrays_in(value, wanted)
    return found
