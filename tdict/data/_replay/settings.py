"""The options that a replay buffer was made with, checked, and as plain data for storing."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

import torch
from torch import Size

from ..._arrays.dtypes import dtype_name
from ..._join.names import Name, NameList, Selector
from ..._ops.windows import Ends, as_paths
from ..._storage.manifest import TORCH_BY_NAME
from ..._tree.node import Path
from .._arguments import at_least

MOST_ROWS: Final = 2**32
MOST_ENVS: Final = 2**24


@dataclass(frozen=True)
class Settings:
    """The options that a stored buffer keeps. `ReplayBuffer` explains them."""

    capacity: int
    envs: int | None
    ends: list[Path] | None
    alpha: float | None
    dtype: torch.dtype | None
    as_list: list[Name]
    as_ragged: list[Name]

    @property
    def step_shape(self) -> Size:
        """The dimensions that each entry of a step starts with."""
        return Size(() if self.envs is None else (self.envs,))

    def to_plain(self) -> dict[str, object]:
        """Return the settings as numbers, strings and lists."""
        return vars(self) | {
            "ends": None if self.ends is None else [list(path) for path in self.ends],
            "dtype": None if self.dtype is None else dtype_name(self.dtype),
            "as_list": [_name_to_plain(name) for name in self.as_list],
            "as_ragged": [_name_to_plain(name) for name in self.as_ragged],
        }


def settings_from_plain(plain: Mapping[str, Any]) -> Settings:
    """Check a result of `Settings.to_plain`, and return the settings."""
    options = {
        "ends": None if plain["ends"] is None else list(map(tuple, plain["ends"])),
        "dtype": None if plain["dtype"] is None else TORCH_BY_NAME[plain["dtype"]],
        "as_list": [_name_from_plain(name) for name in plain["as_list"]],
        "as_ragged": [_name_from_plain(name) for name in plain["as_ragged"]],
    }
    return checked_settings(**{**plain, **options})


def checked_settings(
    capacity: int,
    envs: int | None,
    ends: Ends,
    alpha: float | None,
    dtype: torch.dtype | None,
    as_list: NameList,
    as_ragged: NameList,
) -> Settings:
    """Return the settings for a user's options, or raise an error that names the bad one."""
    envs = None if envs is None else at_least(1, envs, "envs", MOST_ENVS)
    capacity = at_least(envs or 1, capacity, "capacity", MOST_ROWS)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(
            f"dtype takes a floating dtype of torch, such as torch.float32, got {dtype}"
        )
    return Settings(
        capacity - capacity % (envs or 1),
        envs,
        None if ends is None else as_paths(ends),
        None if alpha is None else exponent(alpha, "alpha"),
        dtype,
        Selector("as_list", as_list).names,
        Selector("as_ragged", as_ragged).names,
    )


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
