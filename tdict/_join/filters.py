"""Choosing entries by regular expressions on their dotted paths."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Final

from .._tree.errors import MAX_DEPTH, too_deep, warn
from .._tree.node import Node, Path, untyped
from .._tree.values import entries_of, is_mapping
from .._tree.walk import leaves

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern] | None


class Matcher:
    """The patterns of one option, which are matched from the start of a dotted path.

    Attributes:
        is_set: Whether the user passed the option, even with no patterns.
        _option: The option's name, for messages.
        _patterns: The compiled patterns.
        _seen: The result for each path that has been tested.
    """

    def __init__(self, option: str, patterns: Patterns) -> None:
        self._option, self.is_set = option, patterns is not None
        sources = [patterns] if isinstance(patterns, (str, re.Pattern)) else list(patterns or ())
        try:
            self._patterns = [re.compile(pattern) for pattern in sources]
        except re.error as error:
            raise ValueError(
                f"{option} takes regular expressions, and {error.pattern!r} is not one: {error}"
            ) from None
        except TypeError:
            raise TypeError(f"{option} takes regular expressions, got {patterns!r}") from None
        self._seen: dict[Path, bool] = {}

    def matches(self, path: Path) -> bool:
        """Return whether any pattern matches `path`."""
        if not self._patterns:
            return False
        if path not in self._seen:
            dotted = ".".join(path)
            self._seen[path] = any(pattern.match(dotted) for pattern in self._patterns)
        return self._seen[path]

    def warn_of_typos(self, batch: Node) -> None:
        """Warn of each pattern that matched no tested path, but closely resembles a known path.

        A key may be absent from some data, so only a near miss counts as a mistake. The known paths
        are the tested ones and the leaves of `batch`.
        """
        for pattern in self._patterns:
            if not any(pattern.match(".".join(path)) for path in self._seen):
                paths = {*self._seen, *[path for path, _ in leaves(batch)]}
                known = [name for name in map(".".join, paths) if not pattern.match(name)]
                for near in get_close_matches(pattern.pattern, known, 1, 0.8):
                    warn(
                        f"the {self._option} pattern {pattern.pattern!r} matches no key. Did you "
                        f"mean {near!r}?"
                    )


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
