"""Importing pyarrow, and the questions about Arrow types that the table modules share."""

from collections.abc import Iterator
from typing import Any, Final

from .._tree.errors import require

# The built-in classes from which Arrow's errors of conversion derive.
CONVERSION_ERRORS: Final = (TypeError, ValueError, OverflowError, NotImplementedError)
# Strings, bytes and lists have 32-bit offsets, unless their type is "large".
MAX_OFFSET: Final = 2**31 - 2


def arrow() -> Any:
    """Import and return pyarrow, or raise an error that names the extra to install."""
    return require("pyarrow", "tables")


def chunks_of(column: Any) -> list[Any]:
    """Return the chunks of an Arrow column. A plain array is its own one chunk."""
    return getattr(column, "chunks", [column])


def is_list(dtype: Any) -> bool:
    """Return whether `dtype` is an Arrow type for lists that may differ in length."""
    return str(dtype).startswith(("list<", "large_list<", "list_view<", "large_list_view<"))


def is_text(dtype: Any) -> bool:
    """Return whether `dtype` is one of Arrow's three types for strings."""
    return str(dtype) in ("string", "large_string", "string_view")


def is_tensor_type(dtype: Any) -> bool:
    """Return whether `dtype` is Arrow's extension type for tensors of a fixed shape."""
    return isinstance(dtype, arrow().FixedShapeTensorType)


def holds_numbers(dtype: Any) -> bool:
    """Return whether an Arrow type is integer, floating or boolean, or nested lists of those."""
    types = arrow().types
    if is_list(dtype) or types.is_fixed_size_list(dtype):
        return holds_numbers(dtype.value_type)
    return bool(types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype))


def types_in(dtype: Any) -> Iterator[Any]:
    """Yield `dtype` and every type that is nested in it."""
    yield dtype
    if isinstance(dtype, arrow().BaseExtensionType):
        yield from types_in(dtype.storage_type)
    elif arrow().types.is_dictionary(dtype):
        yield from types_in(dtype.value_type)
    else:
        for i in range(dtype.num_fields):
            yield from types_in(dtype.field(i).type)
