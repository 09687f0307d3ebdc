"""Checks of the arguments that several classes in this package take."""

import operator
from math import inf
from typing import SupportsIndex, cast

from .._batch import NestedBatch
from .._tree.values import describe


def at_least(least: int, value: object, name: str, most: float = inf) -> int:
    """Return `value`, the argument called `name`, as an int from `least` to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        fix = "Pass envs.num_envs" if hasattr(value, "num_envs") else "Convert it with int()"
        raise TypeError(f"{name} must be an int, got {describe(value)}. {fix}")
    value = operator.index(cast(SupportsIndex, value))
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}. Lower it")
    return value


def batch_class(cls: object, name: str) -> type[NestedBatch]:
    """Return `cls`, the argument called `name`, if it is `NestedBatch` or a subclass."""
    if not (isinstance(cls, type) and issubclass(cls, NestedBatch)):
        raise TypeError(f"{name} takes a subclass of NestedBatch, got {cls!r}")
    return cls
