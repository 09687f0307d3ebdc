"""Choosing entries by regular expressions on their dotted paths."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from difflib import get_close_matches
from typing import Final

from .._tree.errors import MAX_DEPTH, too_deep, warn
from .._tree.node import Node, Path, untyped
from .._tree.values import entries_of, has_keys, is_mapping

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern] | None
# How alike two names must be, on difflib's scale of 0 to 1, for one to count as a misspelling.
_NEAR: Final = 0.8


class Matcher:
    """The patterns of one option, which are matched from the start of a dotted path.

    Attributes:
        is_set: Whether the user passed the option, even with no patterns.
        patterns: The compiled patterns.
        _option: The option's name, for messages.
        _sources: The patterns as the user gave them.
        _seen: The result for each path that has been tested.
    """

    def __init__(self, option: str, patterns: Patterns) -> None:
        self._option, self.is_set = option, patterns is not None
        sources = [patterns] if isinstance(patterns, (str, re.Pattern)) else patterns or ()
        try:
            self._sources = tuple(sources)
            self.patterns = [re.compile(pattern) for pattern in self._sources]
        except re.error as error:
            raise ValueError(
                f"{option} takes regular expressions, and {error.pattern!r} is not one: {error}"
            ) from None
        except TypeError:
            raise TypeError(
                f"{option} takes regular expressions, got {patterns!r}. Write a path with dots, "
                'as in "obs.image", and ".*" for all keys'
            ) from None
        self._seen: dict[Path, bool] = {}

    def matches(self, path: Path) -> bool:
        """Return whether any pattern matches `path`."""
        if not self.patterns:
            return False
        if path not in self._seen:
            dotted = ".".join(path)
            self._seen[path] = any(pattern.match(dotted) for pattern in self.patterns)
        return self._seen[path]

    def names(self, path: Path) -> bool:
        """Return whether one of the patterns is exactly the dotted `path`."""
        return bool(path) and ".".join(path) in self._sources

    def warn_of_mistakes(self, known: Callable[[], Iterable[Path]]) -> None:
        """Warn of each pattern that seems to have matched too little or too much.

        `known` returns the paths in the data. It is called only if a pattern has matched nothing.
        """
        if not self.patterns:
            return
        tested = [".".join(path) for path in self._seen]
        for pattern in self.patterns:
            matched = [name for name in tested if pattern.match(name)]
            if not matched:
                self._warn_if_near(pattern, {*self._seen, *known()})
            elif len(matched) > 1 and pattern.pattern in self._sources:  # it was given as a string
                self._warn_if_too_wide(pattern.pattern, matched)

    def _warn_if_near(self, pattern: re.Pattern[str], known: Collection[Path]) -> None:
        """Warn if `pattern`, which matched no tested path, seems to be meant for a known one.

        A key may be absent from some data, so only a near miss counts as a mistake.
        """
        text, names = pattern.pattern, sorted(map(".".join, known))
        problem = f"the {self._option} pattern {text!r} matches no key"
        parts = re.split(r"[,\s]+", text.strip())
        missed = sorted(path for path in known if not self._covers(path))
        inner = [".".join(path) for path in missed if _matches_a_tail(pattern, path)]
        untested = [path[:-1] for path in known if pattern.match(".".join(path))]
        if untested:  # the key exists, but the walk stopped at a node above it
            is_inside_leaf = any(self._seen.get(parent) is False for parent in untested)
            if is_inside_leaf and self._option in ("include", "exclude"):
                warn(
                    f"{problem}, because a tuple or dataclass is kept or dropped whole. "
                    "Name its key"
                )
        elif self._sources in known:
            dotted = ".".join(map(str, self._sources))
            warn(
                f"{self._option}={self._sources!r} is several patterns and not a path, so it "
                f"matches all of {self._sources[0]!r}. In place of the whole tuple, write "
                f"{dotted!r}"
            )
        elif len(parts) > 1 and set(parts) <= set(names):
            warn(f"{problem}. Pass several keys as a list: {parts}")
        elif inner:
            warn(f"{problem}. Patterns match from the start of the path, so write {inner[0]!r}")
        elif text.startswith("_") and any(pattern.search(".".join(path)) for path in missed):
            warn(f"{problem}. Patterns match from the start of the path, so write {'.*' + text!r}")
        elif near := _misspelt(text, names):
            warn(f"{problem}. Did you mean {near!r}?")

    def _covers(self, path: Path) -> bool:
        return any(pattern.match(".".join(path)) for pattern in self.patterns)

    def _warn_if_too_wide(self, text: str, matched: list[str]) -> None:
        """Warn if the pattern `text` is empty, or is one key and also `matched` a longer key."""
        if not text:
            return warn(f"the empty {self._option} pattern matches every key. Pass None for none")
        others = [pattern for pattern in self.patterns if pattern.pattern != text]
        named = {text, *[name for name in matched if any(p.fullmatch(name) for p in others)]}
        longer = [n for n in matched if not any(f"{n}.".startswith(f"{key}.") for key in named)]
        has_members = any(name.startswith(f"{text}.") for name in matched)
        if longer and (has_members or text in matched):
            exact = text + ("($|[.])" if has_members else "$")
            warn(
                f"the {self._option} pattern {text!r} also matches {longer[0]!r}. Write "
                f"{exact!r} for that key alone, or {text + '.*'!r} for all that start with it"
            )


def _matches_a_tail(pattern: re.Pattern[str], path: Path) -> bool:
    """Return whether `pattern` matches all of `path` once some leading keys are left off."""
    return any(pattern.fullmatch(".".join(path[start:])) for start in range(1, len(path)))


def _misspelt(text: str, names: list[str]) -> str | None:
    """Return the one of `names` that `text` seems to misspell, if there is one."""
    # difflib rates two swapped letters in a short name too low. Swapped digits are another key.
    swaps = {
        text[:i] + text[i + 1] + text[i] + text[i + 2 :]
        for i in range(len(text) - 1)
        if text[i : i + 2].isalpha() and len(text) > 2
    }
    near = [name for name in names if name in swaps] or get_close_matches(text, names, 1, _NEAR)
    return near[0] if near else None


def near_miss(name: str, known: Iterable[Path]) -> str | None:
    """Return the dotted known path that ends in `name`, or that `name` misspells. Or None."""
    names = sorted(map(".".join, known))
    return next((n for n in names if n.endswith(f".{name}")), None) or _misspelt(name, names)


def warn_of_near_miss(option: str, name: str, known: Iterable[Path]) -> None:
    """Warn if `name`, which `option` names and no entry has, seems meant for a known path."""
    if near := near_miss(name, known):
        warn(f"{option} names {name!r}, which matches no entry. Did you mean {near!r}?")


def paths_in(
    value: object, path: Path = (), stop: Callable[[Path], bool] | None = None
) -> Iterator[Path]:
    """Yield the path of each entry at every depth, but none inside those that `stop` picks."""
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    for key, member in entries_of(value).items():
        yield (*path, key)
        if has_keys(member) and not (stop and stop((*path, key))):
            yield from paths_in(member, (*path, key), stop)


NOTHING: Final = Matcher("", None)


def matcher(option: str, patterns: Patterns) -> Matcher:
    """Return a `Matcher` for the option named `option`, or the shared `NOTHING` if it is unset."""
    return NOTHING if patterns is None else Matcher(option, patterns)


def filter_keys(
    node: object, include: Matcher, exclude: Matcher, path: Path, included: bool
) -> object:
    """Return `node` without the entries that the filters drop, or itself if they drop none.

    A nested mapping that ends up empty is dropped too.

    Args:
        node: A batch or a mapping.
        include: Matches the paths to keep.
        exclude: Matches the paths to drop, even if they are included.
        path: The path of `node` in its sample.
        included: Whether all of `node` is included, whatever `include` matches.
    """
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    entries = entries_of(node)
    kept = {}
    for key, value in entries.items():
        where = (*path, key)
        if exclude.matches(where):
            continue
        is_in = included or include.matches(where)
        if is_mapping(value):
            value = filter_keys(value, include, exclude, where, is_in)
            is_in = len(entries_of(value)) > 0
        if is_in:
            kept[key] = value
    if len(kept) == len(entries) and all(kept[key] is entries[key] for key in kept):
        return node
    return untyped(kept, node._shape) if isinstance(node, Node) else kept
