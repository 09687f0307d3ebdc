"""How the pickles of earlier releases find what they name."""

import dis
import re
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Final

# By each private module that a released pickle names, the module that has its classes today.
_MOVED: Final = {
    "tdict._rows.sequence": "tdict._ops.rows",
    "tdict._kinds.jagged_array": "tdict._kinds.ragged.jagged",
    "tdict._interop.arrow_to_cells": "tdict._interop.arrow",
    "tdict._ops.at": "tdict._ops.write",
    "tdict.data._sampler.sampler": "tdict.data._sampler",
    "tdict.data._sampler.source": "tdict.data._epochs",
    "tdict.data._sampler.plan": "tdict.data._epochs",
}
_PATTERN_OPTIONS: Final = ("include", "exclude", "as_list", "as_ragged")


def keep_old_modules() -> None:
    """Make each imported module of today importable under its old names too."""
    for old, new in _MOVED.items():
        if new in sys.modules:
            sys.modules[old] = sys.modules[new]
    # Importing a module imports its package first, and this package is gone.
    sys.modules["tdict._rows"] = sys.modules[_MOVED["tdict._rows.sequence"]]


def keep_old_collators(cls: Any) -> None:
    """Let the collators that 0.1 to 0.3 pickled go on reading their strings as patterns.

    Such a pickle is a `functools.partial` of `getattr(cls, "collate")`, and has no version. So a
    new pickle asks for the method by another name, and an unpickler that asks for "collate" gets
    one that compiles the strings first.
    """
    collate = vars(cls)["collate"].__func__
    collate.__name__ = "_collate"
    cls._collate, cls.collate = classmethod(collate), _CollateMethod(collate)
    cls._collate_by_patterns = classmethod(_collate_by_patterns)


class _CollateMethod(classmethod):  # type: ignore[type-arg]
    """The class method `collate`, which an unpickler sees as `_collate_by_patterns`."""

    def __get__(self, instance: object, cls: Any = None) -> Callable[..., object]:
        is_old = _is_unpickling(sys._getframe(1))
        return cls._collate_by_patterns if is_old else cls._collate  # type: ignore[no-any-return]


def _is_unpickling(caller: FrameType) -> bool:
    """Return whether `caller` is in a call of `load` or `loads`, and not reading an attribute."""
    code = caller.f_code
    is_calling = dis.opname[code.co_code[caller.f_lasti]].startswith(("CALL", "PRECALL"))
    has_load = code.co_name.startswith("load") or not {"load", "loads"}.isdisjoint(code.co_names)
    return is_calling and has_load


def _collate_by_patterns(cls: Any, /, samples: Iterable[object], **options: Any) -> object:
    for name in _PATTERN_OPTIONS:
        if (texts := options.get(name)) is not None:
            is_one = isinstance(texts, (str, re.Pattern))
            options[name] = [re.compile(text) for text in ([texts] if is_one else texts)]
    return cls._collate(samples, **options)
