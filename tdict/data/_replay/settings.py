"""The options that a replay buffer was made with, checked, and as plain data for storing."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Size

from ..._arrays.dtypes import dtype_name, torch_dtype
from ..._join.names import Name, NameList, Selector
from ..._join.options import Casts, Dtypes, Fills, FillValues
from ..._kinds.constant import Const
from ..._ops.windows import Ends, Key, as_paths
from ..._storage.manifest import TORCH_BY_NAME
from ..._tree.coerce import as_path
from ..._tree.errors import show_path
from ..._tree.node import NO_ROWS, Path, untyped
from .._arguments import at_least
from .._row_types import detached_copy

MOST_ROWS: Final = 2**32
MOST_ENVS: Final = 2**24


@dataclass(frozen=True)
class Settings:
    """The options that a stored buffer keeps. `ReplayBuffer` explains them."""

    capacity: int
    envs: int | None
    ends: list[Path] | None
    alpha: float | None
    dtype: torch.dtype | dict[Key, torch.dtype] | None
    as_list: list[Name]
    as_ragged: list[Name]
    fill: dict[Key, object]
    next_of: dict[Path, Path]

    @property
    def step_shape(self) -> Size:
        """The dimensions that each entry of a step starts with."""
        return Size(() if self.envs is None else (self.envs,))

    def to_plain(self) -> dict[str, object]:
        """Return the settings as numbers, strings and lists, and the fill values as a batch."""
        return vars(self) | {
            "ends": None if self.ends is None else [list(path) for path in self.ends],
            "dtype": _dtype_to_plain(self.dtype),
            # In a batch, ndarrays pass `torch.load(weights_only=True)`.
            "fill": untyped({"pairs": Const(list(self.fill.items()))}, NO_ROWS),
            "next_of": [[path, source] for path, source in self.next_of.items()],
            "as_list": [_name_to_plain(name) for name in self.as_list],
            "as_ragged": [_name_to_plain(name) for name in self.as_ragged],
        }


def settings_from_plain(plain: Mapping[str, Any]) -> Settings:
    """Check a result of `Settings.to_plain`, and return the settings."""
    options = {
        "ends": None if plain["ends"] is None else list(map(tuple, plain["ends"])),
        "dtype": _dtype_from_plain(plain["dtype"]),
        "fill": dict(plain["fill"]["pairs"]) if "fill" in plain else {},
        "next_of": dict(plain.get("next_of", ())),
        "as_list": [_name_from_plain(name) for name in plain["as_list"]],
        "as_ragged": [_name_from_plain(name) for name in plain["as_ragged"]],
    }
    return checked_settings(**{**plain, **options})


def checked_settings(
    capacity: int,
    envs: int | None,
    ends: Ends,
    alpha: float | None,
    dtype: torch.dtype | Dtypes,
    as_list: NameList,
    as_ragged: NameList,
    fill: Fills,
    next_of: Mapping[Any, Key] | None,
) -> Settings:
    """Return the settings for a user's options, or raise an error that names the bad one."""
    envs = None if envs is None else at_least(1, envs, "envs", MOST_ENVS)
    capacity = at_least(envs or 1, capacity, "capacity", MOST_ROWS)
    FillValues(fill)  # checks it
    end_paths = None if ends is None else as_paths(ends)
    return Settings(
        capacity - capacity % (envs or 1),
        envs,
        end_paths,
        None if alpha is None else exponent(alpha, "alpha"),
        _checked_dtype(dtype),
        Selector("as_list", as_list).names,
        Selector("as_ragged", as_ragged).names,
        detached_copy(dict(fill or {})),
        _checked_pairs({} if next_of is None else next_of, end_paths or []),
    )


def _checked_dtype(dtype: torch.dtype | Dtypes) -> torch.dtype | dict[Key, torch.dtype] | None:
    if isinstance(dtype, Mapping):
        parsed = Casts(dtype).by_path
        return {key: torch_dtype(parsed[as_path(key)]) for key in dtype}
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            "dtype takes a floating dtype of torch, such as torch.float32, or dtypes by key, got "
            f"{dtype}"
        )
    return dtype


def _checked_pairs(next_of: Mapping[Any, Key], ends: list[Path]) -> dict[Path, Path]:
    """Return `next_of` by paths. No successor may be, hold or lie in another named entry."""
    if not isinstance(next_of, Mapping):
        raise TypeError(f"next_of takes a dict such as {{'next_obs': 'obs'}}, got {next_of!r}")
    pairs = {as_path(key): as_path(source) for key, source in next_of.items()}
    for path in pairs:
        for other in [*pairs.keys() - {path}, *pairs.values(), *ends]:
            if overlap(path, other):
                raise ValueError(
                    f"next_of reads {show_path(path)} from the next row, so next_of and ends "
                    f"cannot also name {show_path(other)}. Write, say, {{'next_obs': 'obs'}}"
                )
    return pairs


def overlap(first: Path, second: Path) -> bool:
    """Return whether two paths are the same, or one lies under the other."""
    return first[: len(second)] == second[: len(first)]


def _dtype_to_plain(dtype: torch.dtype | dict[Key, torch.dtype] | None) -> object:
    if isinstance(dtype, dict):
        return [[key, dtype_name(each)] for key, each in dtype.items()]
    return None if dtype is None else dtype_name(dtype)


def _dtype_from_plain(plain: str | list[tuple[Key, str]] | None) -> object:
    if isinstance(plain, list):
        return {key: TORCH_BY_NAME[name] for key, name in plain}
    return None if plain is None else TORCH_BY_NAME[plain]


def exponent(value: float, name: str) -> float:
    """Return `value`, the argument called `name`, as a finite float that is not negative."""
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be 0 or more, and is usually at most 1, got {value}")
    return float(value)


def _name_to_plain(name: Name) -> object:
    """Return a pattern as a string with its flags written into it, and a key in a dict."""
    if not isinstance(name, re.Pattern):
        return {"key": name}
    flags = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
    letters = "".join(letter for letter, flag in flags.items() if name.flags & flag)
    bare = re.sub(r"^(\(\?[aimsx]+\))+", "", name.pattern)
    return f"(?{letters}){bare}" if letters else bare


def _name_from_plain(plain: str | Mapping[str, Name]) -> Name:
    return re.compile(plain) if isinstance(plain, str) else plain["key"]
