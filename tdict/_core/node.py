"""One level of a batch, its unchecked constructor, and the wrappers it stores."""

from typing import Any, ClassVar, Final, Generic, Protocol, TypeVar

from torch import Size

N = TypeVar("N", bound="Node")
T_co = TypeVar("T_co", covariant=True)

Path = tuple[str, ...]
Entries = dict[str, Any]

NO_ROWS: Final = Size(())
NESTED: Final = "nested"


class Declared(Protocol):
    """What the layers below the schema need from a typed class."""

    def admit(self, node: "Node", entries: Entries) -> Entries: ...


class Node:
    """Stored values by key, and the batch size they share.

    `_role` is None for a batch of its own and NESTED for one inside another. In a `Struct` it is
    the type that the members came from.
    """

    _data: Entries
    _shape: Size
    _role: Any = None
    _schema: ClassVar[Declared | None] = None
    # The class for a level that has no type of its own. It is defined far above this module.
    _plain: ClassVar[type["Node"]]


_new = object.__new__


def build(cls: type[N], data: Entries, shape: Size, role: Any = None) -> N:
    node = _new(cls)
    # The public class overrides __setattr__. This is the fastest way past it that compiles.
    state = node.__dict__
    state["_data"] = data
    state["_shape"] = shape
    state["_role"] = role
    return node


def become(node: Node, data: Entries, shape: Size) -> None:
    state = node.__dict__
    state["_data"] = data
    state["_shape"] = shape


def take_leaves(node: Node, other: Node) -> None:
    """Give the levels of `node` the leaves of `other`, which has the same keys."""
    for key, value in other._data.items():
        if isinstance(value, Node):
            take_leaves(node._data[key], value)
        else:
            node._data[key] = value
    node.__dict__.pop("_lent", None)


def copy_levels(node: N, role: Any = None) -> N:
    """New levels over the same leaves."""
    data = node._data.copy()
    for key, value in data.items():
        if isinstance(value, Node):
            data[key] = copy_levels(value, value._role or NESTED)
    return build(type(node), data, node._shape, role)


class Const(Generic[T_co]):
    """Marks a value as the same for all rows. Reading its key gives the value itself.

    >>> batch = NestedBatch(x=torch.zeros(4), classes=Const(["cat", "dog"]))
    >>> batch[0]["classes"]
    ['cat', 'dog']
    """

    __slots__ = ("_value",)

    def __init__(self, value: T_co) -> None:
        self._value = value

    @property
    def value(self) -> T_co:
        """The wrapped value."""
        return self._value

    def __repr__(self) -> str:
        return f"Const({self._value!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const):
            return NotImplemented
        return self._value is other._value or bool(self._value == other._value)

    def __hash__(self) -> int:
        return hash(self._value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self._value,)


class Implied(Const[Any]):
    """A value that is constant only because its level has rows. In a sample it is the row's own."""

    __slots__ = ()


NONE: Final = Const(None)


class Column:
    """One object for each row, in lists nested once per batch dimension of its level.

    In a sample there are no lists left, and `rows` is the object. `lock` is the reason that a row
    write must be refused, where one would reach somebody's arrays and miss their lists.
    """

    __slots__ = ("lock", "rows")

    def __init__(self, rows: Any, lock: str | None = None) -> None:
        self.rows = rows
        self.lock = lock
