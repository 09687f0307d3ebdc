"""Constants: values that are the same for all rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final, Generic, TypeVar

from torch import Size

from .._tree.coerce import coerce
from .._tree.errors import short_repr
from .._tree.kind import KINDS, Join, Memo, Visit, register
from .._tree.node import ATOMIC, NO_ROWS, Node, untyped
from .._tree.rowmaps import RowMap
from .._tree.stored_kind import StoredKind, Write
from .._tree.values import (
    clone_value,
    describe,
    is_none,
    map_inside,
    same,
    summary,
    unwrap,
)
from .column_storage import filled

T_co = TypeVar("T_co", covariant=True)


class Const(Generic[T_co]):
    """A value that is the same for all rows of a batch.

    Wrap a list or an array in `Const` to stop the batch from reading it as one item per row. Wrap a
    number to stop it from making the batch size `()`. A string or None beside entries with rows is
    a constant without the wrapper.

    - A constant has no effect on the batch size, and stays a constant in rows and slices. Reading
      its key gives the value without the wrapper.
    - `to` and `clone` reach the arrays in a constant. `apply`, arithmetic and `reduce` leave a
      constant as it is.
    - The items of a join must agree on a constant. `cat` and `pad_stack` take `constants="column"`
      to make a list column of differing values instead.
    - A row write cannot change a constant. As the value in a row write, `Const(x)` puts `x` in
      every chosen row.

    In a typed batch, a field of type `Annotated[X, Const]` takes a plain `X`, and stores it as a
    constant. The items of a join must agree on such a field, even with `constants="column"`. So
    must the rows of a table or a plain batch that is converted to the class. `zeros` needs the
    field to have a default.

    Args:
        value: Any object. It is not copied.

    Examples:
        >>> batch = NestedBatch(x=torch.zeros(4), classes=Const(["cat", "dog"]))
        >>> batch[0]["classes"]
        ['cat', 'dog']

        >>> class Audio(NestedBatch):
        ...     wav: Tensor
        ...     rate: Annotated[int, Const]
        >>> Audio.collate([{"wav": torch.zeros(100), "rate": 8000}] * 2).rate
        8000
    """

    __slots__ = ("_value",)

    def __init__(self, value: T_co) -> None:
        self._value = value

    @property
    def value(self) -> T_co:
        """The wrapped value.

        Examples:
            >>> Const(8000).value
            8000
        """
        return self._value

    def __repr__(self) -> str:
        return f"Const({self._value!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const):
            return NotImplemented
        return self._value is other._value or bool(self._value == other._value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> tuple[object, ...]:
        if type(self._value) in ATOMIC:
            return Const, (self._value,)
        # A batch stores an ndarray in a form that `torch.load` accepts with `weights_only`.
        return Const, (None,), untyped({"": self}, NO_ROWS)

    def __setstate__(self, holder: Node) -> None:
        self._value = unwrap(holder._data[""])


class Implied(Const[object]):
    """A string or other object that is a constant only because the entries beside it have rows.

    If the batch is reinterpreted as one sample, the value becomes ordinary data of that sample.
    A `Const` that the user wrote stays a constant.
    """

    __slots__ = ()


NONE: Final = Const(None)


Constant = Const[object]


class ConstantKind(StoredKind[Constant]):
    """The kind of `Const` and `Implied`. Operations on rows return the constant unchanged."""

    has_rows = False
    tags = ("const", "implied")

    def coerce(self, value: Constant, shape: Size, depth: int) -> object:
        return value

    def for_sample(self, value: Constant) -> object:
        return value._value if type(value) is Implied else value

    def unwrap(self, value: Constant) -> object:
        return value._value

    def describe(self, value: Constant) -> str:
        return f"the constant {short_repr(value._value)}"

    def summary(self, value: Constant) -> str:
        return "None" if value._value is None else f"Const({summary(value._value)})"

    def take(self, value: Constant, rows: RowMap) -> object:
        return value

    def unbind(self, value: Constant, shape: Size) -> Iterable[object]:
        return [value] * shape[0]

    def _unchanged(self, value: Constant, *arguments: object) -> Constant:
        return value

    blank = reserve = first_rows = broadcast_rows = map_backing_arrays = _unchanged  # type: ignore[assignment]

    def promote_empty(self, value: Constant, shape: Size, new: object, new_shape: Size) -> object:
        """Turn a constant None into a list column of None, which can hold any new row."""
        return coerce(filled(None, shape), shape) if value._value is None else None

    def plan_write(self, value: Constant, new: object, write: Write) -> None:
        """Check that `new` equals the constant. A row write never changes a constant."""
        if not same(value._value, unwrap(new)):
            raise ValueError(
                f"expected {describe(value)}, which all rows share, got {describe(new)}. "
                "Leave it out, or store the entry as a list with one item per row"
            )

    def join(self, values: Sequence[object], types: set[type], join: Join) -> object:
        """Return the constant that all items share, and raise if their constants differ.

        Return None if some items have rows here, or if only some of them have None.
        """
        nones = sum(map(is_none, values))
        if nones == len(values):
            return NONE
        if nones or any(KINDS[cls].has_rows for cls in types):
            return None
        for i, value in enumerate(values):
            if value is not values[0] and not same(unwrap(values[0]), unwrap(value)):
                raise ValueError(
                    f"a constant must be the same in all {join.noun}s, but "
                    f"{join.mismatch(values, i)}. If it differs by row, build each sample with "
                    'batch_size=(), or pass constants="column" to cat or pad_stack. Or drop it '
                    "with exclude()"
                )
        return values[0]

    def to_rows(self, value: Constant, shape: Size) -> object:
        return filled(value._value, shape)

    def map_inside(
        self, value: Constant, visit: Visit, others: Sequence[object], depth: int
    ) -> object:
        mapped = map_inside(value._value, visit, list(map(unwrap, others)), depth + 1)
        return value if mapped is value._value else type(value)(mapped)

    def clone(self, value: Constant, memo: Memo | None, depth: int) -> object:
        return type(value)(clone_value(value._value, memo, depth + 1))

    def equal(self, value: Constant, other: object, depth: int) -> bool:
        return isinstance(other, Const) and same(value._value, other._value, depth + 1)

    def encode(self, value: Constant, encode: Callable[..., object]) -> object:
        return ["implied" if type(value) is Implied else "const", encode(value._value)]

    def decode(self, tag: str, parts: list[object], shape: Size) -> Constant:
        (value,) = parts
        return Const(value) if tag == "const" else Implied(value)


register(ConstantKind(), Const, Implied)
