"""Values as short text on one line, measured in the columns of a terminal."""

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Final

import numpy as np
import torch

from .._arrays.backend import is_array, is_tensor
from .._kinds.ragged.array import Ragged
from .._tree.kind import KINDS
from .._tree.structs import struct_type
from .._tree.values import is_mapping, summary
from .reading import contents, is_sparse, members, on_host, why_unreadable

_MOST_ITEMS: Final = 6


def printable(text: str) -> str:
    """Return `text` with newlines and other control characters written as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _char_width(char: str) -> int:
    if char == "\ufe0f":  # makes the narrow character before it a wide emoji
        return 1
    if unicodedata.category(char) in ("Mn", "Me"):  # an accent, drawn over another character
        return 0
    return 2 if unicodedata.east_asian_width(char) in "WF" else 1


def width_of(text: str) -> int:
    """Return the number of columns that printable `text` takes. A CJK character takes two."""
    return sum(map(_char_width, text))


def clip(chars: Iterable[str], width: int) -> str:
    """Join `chars`, and end with "..." if they exceed `width` columns. The rest is not read."""
    text, used, kept = "", 0, 0
    for char in chars:
        text, used = text + char, used + _char_width(char)
        if used > width or len(text) > 4 * width:  # accents take no columns
            return text[:kept] + "..."
        kept += used <= width - 3
    return text


def show_number(number: Any) -> str:
    """Return an integer in full, and another number with four significant digits."""
    return str(number) if isinstance(number, (int, np.integer, np.bool_)) else f"{number:.4g}"


def preview(value: object, width: int) -> str:
    """Return the start of `value` in at most `width` columns. Only that start is read."""
    return clip((char for piece in _pieces(value, width) for char in printable(piece)), width)


def _pieces(value: Any, width: int) -> Iterator[str]:
    """Yield the text of `value` piece by piece, so that the caller can stop at any point."""
    value = contents(value)
    if is_array(value) and why_unreadable(value):
        yield summary(value)
    elif isinstance(value, np.ndarray) and value.dtype.names and not value.ndim:
        yield str(value)
    elif is_array(value) and not value.ndim:
        yield from _pieces(None if value is np.ma.masked else on_host(value)[()], width)
    elif is_array(value) or isinstance(value, Ragged):
        yield from _listed("[", (("", item) for item in _first_items(value)), "]", width)
    elif (inside := members(value)) is not None:
        cls = struct_type(value)
        if KINDS[cls] is KINDS[list] or cls is tuple:
            start, end = "()" if cls is tuple else "[]"
            yield from _listed(start, (("", item) for item in inside.values()), end, width)
        elif is_mapping(value):
            yield from _listed("{", ((f"{k!r}: ", v) for k, v in inside.items()), "}", width)
        else:
            named = ((f"{name}=", item) for name, item in inside.items())
            yield from _listed(f"{cls.__name__}(", named, ")", width)
    elif isinstance(value, (str, bytes)):
        yield repr(value[:width])
    elif isinstance(value, (float, complex, np.inexact)):
        yield show_number(value)
    else:
        try:
            yield (str(value) if isinstance(value, np.generic) else repr(value))[: width + 1]
        except Exception:  # a broken object is a reason to look at a batch
            yield f"<{type(value).__name__}>"


def _first_items(array: Any) -> Iterator[object]:
    """Yield the first items of an array or of ragged rows, along the first dimension."""
    if is_tensor(array) and is_sparse(array):
        array = array.detach().cpu().to_sparse_coo()
        for dim, size in enumerate(array.shape):
            array = torch.narrow_copy(array, dim, 0, min(size, _MOST_ITEMS + 1))
        array = on_host(array)
    return (array[i] for i in range(len(array)))


def _listed(start: str, items: Iterable[tuple[str, object]], end: str, width: int) -> Iterator[str]:
    """Yield the first few `items`, each after its label, between `start` and `end`."""
    yield start
    for i, (label, item) in enumerate(islice(items, _MOST_ITEMS + 1)):
        yield ", " * bool(i)
        if i == _MOST_ITEMS:
            yield "..."
        else:
            yield label
            yield from _pieces(item, width)
    yield end
