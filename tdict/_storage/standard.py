"""Manifests for paths, enums, dates and similar values in files. Pickles do not need these."""

import sys
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, Flag
from functools import cache
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, Final
from uuid import UUID

import numpy as np

from .._tree.errors import require
from .._tree.kind import library_class
from .manifest import Manifest

_FROM_TEXT: Final[dict[str, Any]] = {
    "path": Path,
    "posix path": PurePosixPath,
    "windows path": PureWindowsPath,
    "date": date.fromisoformat,
    "decimal": Decimal,
    "uuid": UUID,
}
_UNITS: Final = ("s", "ms", "us", "ns")


def encode_standard(value: Any) -> Manifest:
    """Return the manifest of a path, enum, date, time, duration, decimal or UUID, or else None.

    pandas' `Timestamp`, `Timedelta`, `NaT` and `NA` are covered too.
    """
    cls = type(value)
    if isinstance(value, Enum):
        member = value.value if isinstance(value, Flag) else value.name
        return ["enum", cls.__module__, cls.__qualname__, member]
    if isinstance(value, PurePath) and cls.__module__.partition(".")[0] == "pathlib":
        pure = "windows path" if isinstance(value, PureWindowsPath) else "posix path"
        return ["path" if isinstance(value, Path) else pure, value.as_posix()]
    if cls in (date, Decimal, UUID):
        return [cls.__name__.lower(), str(value)]
    if cls in (datetime, time):
        return [cls.__name__, value.replace(tzinfo=None).isoformat(), value.fold, *_zone_of(value)]
    if cls is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    pandas_types = ("pandas.Timestamp", "pandas.Timedelta", "pandas.NaTType", "pandas.NAType")
    match library_class(cls, pandas_types):
        case "pandas.Timestamp":
            return ["Timestamp", int(value.asm8.view(np.int64)), value.unit, *_zone_of(value)]
        case "pandas.Timedelta":
            return ["Timedelta", int(value.asm8.view(np.int64)), value.unit]
        case "pandas.NaTType" | "pandas.NAType":
            return [cls.__name__.removesuffix("Type")]
    return None


def decode_standard(manifest: Manifest) -> object:
    """Return the value for a result of `encode_standard`. An unknown form raises ValueError."""
    match manifest:
        case [str(tag), str(text)] if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](text)
        case ["enum", str(module), str(name), str() | int() as member]:
            return _member_of(_find_enum(module, name), member)
        case ["datetime" | "time" as tag, str(text), int(fold), name, offset]:
            naive = (time if tag == "time" else datetime).fromisoformat(text)
            return naive.replace(tzinfo=_zone(name, offset), fold=fold)
        case ["timedelta", int(days), int(seconds), int(microseconds)]:
            return timedelta(days, seconds, microseconds)
        case ["Timestamp", int(count), unit, name, offset] if unit in _UNITS:
            moment, zone = _pandas().Timestamp(np.datetime64(count, unit)), _zone(name, offset)
            return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)
        case ["Timedelta", int(count), unit] if unit in _UNITS:
            return _pandas().Timedelta(np.timedelta64(count, unit))
        case ["NaT" | "NA" as name]:
            return getattr(_pandas(), name)
    raise ValueError(f"{str(manifest)[:60]} is not a known kind of value")


def _pandas() -> Any:
    return require("pandas")


def _zone_of(value: datetime | time) -> tuple[str | None, float | None]:
    """Return the time zone's name in zoneinfo or pytz, and its UTC offset in seconds.

    The offset serves a reader that lacks the named zone.
    """
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    offset = value.utcoffset()
    return name, None if offset is None else offset.total_seconds()


@cache
def _zone_names() -> set[str]:
    import zoneinfo  # here, to keep `import tdict` quick

    return zoneinfo.available_timezones()


def _zone(name: str | None, offset: float | None) -> tzinfo | None:
    """Return the zone called `name` if this system has it, or else a fixed `offset`, or None."""
    if name is not None and name in _zone_names():
        from zoneinfo import ZoneInfo

        return ZoneInfo(name)
    return None if offset is None else timezone(timedelta(seconds=offset))


def _enums(base: type[Enum] = Enum) -> Iterator[type[Enum]]:
    for cls in base.__subclasses__():
        yield cls
        yield from _enums(cls)


def _find_enum(module: str, name: str) -> type[Enum]:
    """Return the enum called `name` that this process has defined, preferring one from `module`.

    The module need not match, because a script's module has several names, such as `__main__`.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, Enum):
        return found
    named = [cls for cls in _enums() if cls.__qualname__ == name]
    if not named:
        raise ValueError(
            f"it holds the enum {name[:60]!r}. Import or define that first, or leave the entry out "
            "with keys="
        )
    return max(reversed(named), key=lambda cls: cls.__module__ == module)


def _member_of(cls: type[Enum], member: str | int) -> Enum:
    """Return the member of `cls` with this name, or the flag with this value."""
    if isinstance(member, int) and issubclass(cls, Flag):
        return cls(member)
    if member not in cls.__members__:
        raise ValueError(f"it holds {cls.__name__}.{str(member)[:60]}. Add that member again")
    return cls[str(member)]
