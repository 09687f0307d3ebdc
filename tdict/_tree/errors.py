"""The text of errors.

A walk adds each key to an error as the error passes through it. So a call that succeeds spends no
time on building paths.
"""

import importlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from difflib import get_close_matches
from enum import Enum
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch

from .node import ATOMIC

E = TypeVar("E", bound=BaseException)

MAX_DEPTH = 100
_MOST_SHOWN = 12


class NoRowsError(IndexError, ValueError):
    """A row operation was called on a sample. Some callers catch IndexError, others ValueError."""


def show_path(path: Sequence[str]) -> str:
    """Return a path as it is quoted in messages, such as `'obs.image'`."""
    if len(path) > _MOST_SHOWN:
        return repr(".".join(path[:6]) + " ... " + ".".join(path[-2:]))
    if len(path) > 1 and any("." in key for key in path):
        return repr(tuple(path))
    return repr(".".join(path))


def show_some(texts: Iterable[str]) -> str:
    """Join `texts` with commas, and cut a long list short with "and 5 more"."""
    shown = list(texts)
    if len(shown) > _MOST_SHOWN + 1:  # "and 1 more" would save no room
        shown[_MOST_SHOWN:] = [f"and {len(shown) - _MOST_SHOWN} more"]
    return ", ".join(shown) or "none"


class AtKey(AbstractContextManager["AtKey"]):
    """A block whose errors name the entry at `keys`. A hot loop calls `add_path` itself."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            add_path(error, *self.keys)


def add_path(error: E, *keys: str) -> E:
    """Put `keys` in front of the key path that `error` reports, and return `error`.

    The error may be of any class, even the user's, and keeps it. So the state is kept in the
    instance's `__dict__`: `_located` has the path so far and the original arguments and notes.
    """
    if not keys or torch.compiler.is_dynamo_compiling():
        return error
    without_path = ((), error.args, getattr(error, "__notes__", []))
    inner, args, notes = vars(error).get("_located", without_path)
    path = (*keys, *inner)
    vars(error)["_located"] = (path, args, notes)
    return add_place(error, f"at key {show_path(path)}", args, notes)


def add_place(error: E, where: str, args: tuple[Any, ...], notes: list[str]) -> E:
    """Make `error` report `where` in front of its `args`, or else as a note after its `notes`."""
    prints_args = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
    if prints_args and len(args) <= 1 and all(isinstance(arg, str) for arg in args):
        error.args = (": ".join((where, *args)),)
    else:
        vars(error)["__notes__"] = [*notes, where]
    return error


def suggest(name: str, known: Iterable[str], noun: str = "keys") -> str:
    """Return a sentence that lists the `known` names, and points to the one nearest `name`."""
    names = list(known)
    nearest = get_close_matches(name, names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The {noun} are: {show_some(map(repr, names))}"


def hints_by_name(table: dict[str, str]) -> dict[str, str]:
    """Split each key of `table` into names. In the code, NAME stands for each of those names."""
    return {n: code.replace("NAME", n) for names, code in table.items() for n in names.split()}


def missing_key(path: Sequence[str], known: Iterable[str]) -> KeyError:
    """Return the error for a `path` whose last key is not among the `known` keys of its node."""
    names, parts = list(known), path[-1].split(".")
    if parts[0] in names:
        return KeyError(f"no key {show_path(path)}. A path is a tuple: {(*path[:-1], *parts)!r}")
    return KeyError(f"no key {show_path(path)}. {suggest(path[-1], names)}")


def bad_key(key: object) -> TypeError:
    """Return the error for a key that is neither a string nor a tuple of strings."""
    is_numbers = isinstance(key, list) and key and all(isinstance(n, Integral) for n in key)
    fix = "Name the entry with a string"
    if is_numbers or isinstance(key, (range, slice, torch.Tensor, np.ndarray)):
        fix = "To pick rows, write batch[index]"
    elif isinstance(key, list):
        fix = "Pass several keys one by one"
    elif isinstance(key, tuple):
        fix = "For rows of an entry, use batch[key][i]"
    elif isinstance(key, int):
        fix += ". To pick rows, write batch[index]"
    return TypeError(
        f"a key must be a string, or a tuple of strings for a path, but got the "
        f"{type(key).__name__} {key!r}. {fix}"
    )


def too_deep() -> ValueError:
    """Return the error for a value that is nested too deeply or contains itself."""
    return ValueError(
        f"the value is nested more than {MAX_DEPTH} levels deep, or contains itself. "
        "Flatten it or break the cycle"
    )


def not_rows(cls: type, fix: str = "write list(value)") -> TypeError:
    """Return the error for a `cls` beside rows, which could be meant as rows or as a constant."""
    return TypeError(
        f"a {cls.__name__} cannot follow the batch's rows. If it has one item for each row, {fix}. "
        "If it is the same for all rows, write Const(value)"
    )


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise ValueError unless `value`, the argument called `name`, is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {show_some(map(repr, choices))}, got {value!r}")


def short_repr(value: object) -> str:
    """Return a short repr of `value`. It reads no array, so it never waits for a device."""
    if type(value) in ATOMIC or isinstance(value, (np.generic, type, Enum)):
        text = repr(value)
        return text if len(text) <= 40 else text[:37] + "..."
    if type(value) is list:
        shown = ["[...]" if type(item) is list else short_repr(item) for item in value[:3]]
        return f"[{', '.join(shown)}{', ...' if len(value) > 3 else ''}]"
    return f"<{type(value).__name__}>"


def first_mismatch(features: Sequence[object]) -> int:
    """Return the position of the first feature that differs from feature 0. There must be one."""
    return next(i for i, feature in enumerate(features) if feature != features[0])


def require(module: str, extra: str | None = None) -> Any:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        how = f"Install tdict's {extra!r} extra, or" if extra else "Run"
        raise ImportError(f"this needs {module}. {how}: pip install {module}") from error
