"""Reading, setting and deleting the entries of a batch as attributes."""

from collections.abc import Callable, Iterable
from inspect import getattr_static
from typing import Any, TypeVar, cast

from .._kinds.constant import Const
from .._tree.errors import suggest
from .._tree.node import Node
from .._tree.values import unwrap
from .guesses import HINTS
from .keys import assign, remove
from .rebuilt import constants_in, wrap_constants

F = TypeVar("F", bound=Callable[..., Any])


def get_attribute(node: Node, name: str) -> object:
    """Return the entry `name`, or raise an AttributeError with advice.

    This is `__getattr__`, so Python calls it only after the normal lookup has failed.
    """
    if name.startswith("_"):
        raise AttributeError(f"{type(node).__name__!r} object has no attribute {name!r}")
    if name in node._data:
        return unwrap(node._data[name])
    schema = node._schema
    if schema is not None and name in schema.fields:
        raise AttributeError(f"{type(node).__name__}.{name} is not set")
    if hasattr(type(node), name):
        return object.__getattribute__(node, name)  # a property failed: show its own error
    hint = f"For what other libraries call {name}, write {HINTS[name]}\n" if name in HINTS else ""
    raise AttributeError(
        f"{type(node).__name__} has no key {name!r}. {hint}{suggest(name, node._data)}"
    )


def set_attribute(node: Node, name: str, value: object) -> None:
    """Set the entry `name`, or call the setter of the class's property of that name.

    Refuse the class's other attributes, a name that is not a field of a typed batch, and in an
    untyped batch a name that starts with an underscore.
    """
    cls = type(node)
    schema = node._schema
    if schema is not None and name in schema.fields:
        old = node._data.get(name)
        # Dataclass helpers assign each field to itself, or to a cast of itself.
        if isinstance(old, Const) and old.value is value:
            value = old
        elif name in (node._casting or ()) and type(value) is type(unwrap(old)):
            value = wrap_constants(value, constants_in(old, node._shape))
        assign(node, (name,), value)
    elif getattr(getattr(cls, name, None), "fset", None) is not None:
        object.__setattr__(node, name, value)
    elif hides_key(cls, name):
        fixes = {"batch_size": "with_batch_size()", "shape": "reshape()", "device": "to()"}
        fix = f", or call {fixes[name]}" if name in fixes else ""
        raise AttributeError(
            f"{name!r} is a method or property of {cls.__name__}, and cannot be assigned. For an "
            f'entry of that name, write batch["{name}"] = value{fix}'
        )
    elif schema is not None:
        raise AttributeError(schema.no_field(name))
    elif name.startswith("_"):
        raise AttributeError(f'for a key that starts with "_", write batch["{name}"] = value')
    else:
        assign(node, (name,), value)


def delete_attribute(node: Node, name: str) -> None:
    """Remove the entry `name`. Raise AttributeError, not KeyError, if there is no such entry."""
    try:
        remove(node, (name,))
    except KeyError as error:
        raise AttributeError(*error.args) from None


def list_attributes(node: Node, usual: Iterable[str]) -> list[str]:
    """Return the names for `dir`: those `usual` ones that can be read, and the keys."""
    missing = {n for n in ("__dataclass_fields__", "_entries_from_buffer") if not hasattr(node, n)}
    return sorted({*usual, *filter(str.isidentifier, node._data)} - missing)


def unless_key(method: F) -> F:
    """Decorate a method whose name a key or a field may also have, and then takes precedence."""
    return cast(F, _UnlessKey(method))


class _UnlessKey:
    """A method that is hidden by an entry of the same name."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, node: Node | None, cls: type) -> object:
        name = self._method.__name__
        if node is not None and name in node._data:
            return unwrap(node._data[name])
        if node is None and name in getattr(cls, "__annotations__", ()):
            raise AttributeError(name)  # or a dataclass would take this for the field's default
        return self._method.__get__(node, cls)


def hides_key(cls: type, name: str) -> bool:
    """Return whether `cls` has a member that a key or a field called `name` cannot replace."""
    return hasattr(cls, name) and not isinstance(getattr_static(cls, name, None), _UnlessKey)
