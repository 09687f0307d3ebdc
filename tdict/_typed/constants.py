"""Fields that are declared as the same for all rows, as in `Annotated[int, Const]`.

Such a field takes a plain value. It is wrapped in `Const` before anything else looks at it, since
a bare number would force the batch size `()`, and a join would turn it into one value per row.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from .._arrays.backend import is_array
from .._join.samples import as_samples, listed
from .._kinds.constant import Const
from .._ops.rows import GatheredRows
from .._tree.coerce import as_batch
from .._tree.errors import add_path, short_repr
from .._tree.kind import KINDS
from .._tree.node import Node, Path, as_view, build_like
from .._tree.values import describe, entries_of, holds_rows, is_mapping, same, unwrap
from .._tree.walk import shallow_copy, unbind_first

T = TypeVar("T")


def with_constants(data: T, paths: Sequence[Path]) -> T:
    """Return a batch or a mapping like `data`, in which the values at `paths` are constants.

    `data` is not changed. If it has nothing to wrap, it is returned itself.
    """
    for path in paths:
        data = _with_constant(data, path)
    return data


def items_with_constants(
    cls: type[Node], items: Iterable[object], names: Sequence[str] | None = None
) -> Iterable[object]:
    """Return the `items` of a join that is to give a `cls`, with its constant fields wrapped."""
    paths = cls._schema.constant_paths() if cls._schema is not None else ()
    if not paths or type(items) is GatheredRows:
        return items
    items = listed(items)
    return items and [with_constants(item, paths) for item in as_samples(items, names)[0]]


def _with_constant(data: Any, path: Path) -> Any:
    key = path[0]
    if not is_mapping(data) or key not in entries_of(data):
        return data
    if KINDS[type(data)].is_foreign:
        data = as_batch(data)  # it knows its batch size, which a dict of its entries would not
    old = entries_of(data)[key]
    try:
        new = _with_constant(old, path[1:]) if path[1:] else _as_constant(old, data)
    except ValueError as error:
        raise add_path(error, key) from None
    if new is old:
        return data
    if not isinstance(data, Node):
        return {**entries_of(data), key: new}
    entries = {**shallow_copy(data)._data, key: new}
    return as_view(build_like(data, entries, data._shape, data._nested), data)


def _as_constant(value: object, holder: object) -> object:
    """Return `value`, an entry of `holder`, as a constant. If it has rows, they must be equal."""
    if type(value) is Const:
        return value
    if not (isinstance(holder, Node) and holder._shape and holds_rows(value)):
        return Const(unwrap(value))
    if is_array(value) and value.ndim == len(holder._shape):
        cells = value.reshape(-1).tolist()  # Python numbers, as the field was given them
    else:
        rows = [build_like(holder, {"cell": value}, holder._shape)]
        for _ in holder._shape:
            rows = [row for part in rows for row in unbind_first(part)]
        cells = [unwrap(row._data["cell"]) for row in rows]
    odd = next((i for i, cell in enumerate(cells) if not same(cells[0], cell)), None)
    if cells and odd is None:
        return Const(cells[0])
    found = (
        f"{describe(value)}, which has no rows to read it from"
        if odd is None
        else f"{short_repr(cells[0])} in row 0 and {short_repr(cells[odd])} in row {odd}"
    )
    raise ValueError(
        f"expected one value for all rows, since the field is declared as Const, got {found}. Set "
        "the entry to Const(value), or remove Const from the annotation"
    )
