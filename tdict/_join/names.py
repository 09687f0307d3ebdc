"""The one rule by which options such as `include`, `as_list` and `fill` name entries.

A string or a tuple is one exact path, and a string may be dotted. It also names all that the entry
holds. A compiled pattern is tried with `re.match` on the dotted path, and may match nothing.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Final, Generic, TypeVar

from .._tree.coerce import as_path
from .._tree.errors import MAX_DEPTH, show_path, suggest, too_deep
from .._tree.node import Entries, Node, Path, untyped
from .._tree.values import entries_of, has_keys, is_mapping, is_none
from .._tree.walk import MISSING

V = TypeVar("V")

Name = str | tuple[str, ...] | re.Pattern[str]
NameList = Name | Iterable[Name] | None

_LOOKS_LIKE_PATTERN: Final = re.compile(r"[*|\\]|^\^|\$$|\.\+|\(\?")
_DIGITS: Final = re.compile(r"\d")
_IF_ABSENT: Final = {"pad": ". If it may be absent, use Pad(required=False)"}
# Shorter keys are alike only if they have the same letters. Longer ones may differ in two letters.
_SHORT_KEY: Final = 4
_LONG_KEY: Final = 10


class Names(Generic[V]):
    """The entries that one option names, each with a value. Call `resolve` before any look-up.

    Attributes:
        option: The option's name, for messages.
        by_path: The value for each path.
        patterns: The compiled patterns.
        _texts: For each path that was given as a string, that string.
        _keys_by_node: For each path on the way to a named one, the keys that lead on.
    """

    patterns: Sequence[re.Pattern[str]] = ()
    by_path: dict[Path, V]
    _keys_by_node: dict[Path, list[str]]

    def __init__(self, option: str, values: Mapping[Any, V]) -> None:
        self.option = option
        self.by_path, self._texts, self._keys_by_node = {}, {}, {}
        if values:
            self._set({as_path(key): value for key, value in values.items()})
            self._texts = {as_path(key): key for key in values if isinstance(key, str)}

    def _set(self, by_path: dict[Path, V]) -> None:
        self.by_path, self._keys_by_node = by_path, {}
        for path in by_path:
            for depth, key in enumerate(path):
                self._keys_by_node.setdefault(path[:depth], []).append(key)

    def resolve(self, items: Sequence[object]) -> None:
        """Turn each dotted string into the path that it spells in `items`."""
        dotted = {path: text for path, text in self._texts.items() if "." in text}
        if dotted:
            moved = {path: _path_spelt_by(text, items) for path, text in dotted.items()}
            self._set({moved.get(path, path): value for path, value in self.by_path.items()})
            self._texts = {moved.get(path, path): text for path, text in self._texts.items()}

    def spread_over_nodes(self, items: Sequence[object], wanted: Callable[[object], bool]) -> None:
        """Replace the name of each nested batch by those of the `wanted` leaves inside it."""
        by_path = dict(self.by_path)
        for path in self.by_path:
            if is_mapping(_first_at(path, items)):
                del by_path[path]
                found = (at for item in items for at in entries_in(_first_at(path, [item]), path))
                leaves = [inner for inner, value in found if not has_keys(value) and wanted(value)]
                by_path |= {inner: self.value_for(inner) for inner in leaves}
        self._set(by_path)

    def value_for(self, path: Path) -> V:
        """Return the value for `path`, or else for the nearest node above it, or else `MISSING`."""
        while path and self.by_path:
            if path in self.by_path:
                return self.by_path[path]
            path = path[:-1]
        return MISSING  # type: ignore[no-any-return]

    def matches(self, path: Path) -> bool:
        """Return whether the option names `path`, or a node above it."""
        is_matched = self.patterns and any(each.match(".".join(path)) for each in self.patterns)
        return bool(is_matched) or self.value_for(path) is not MISSING

    def keys_under(self, path: Path) -> list[str]:
        """Return the keys of the node at `path` that the option names or has a path through."""
        return self._keys_by_node.get(path, [])

    def touches(self, path: Path) -> bool:
        """Return whether the option matches `path`, or has a path to an entry inside it."""
        return self.matches(path) or path in self._keys_by_node

    def check(
        self,
        items: Sequence[object],
        may_be_absent: Callable[[Path], bool] = lambda _: False,
        could_mean: Callable[[object], bool] = lambda _: True,
    ) -> None:
        """Raise KeyError for a path that no item has.

        One that `may_be_absent` raises only if it nearly names another entry, whose value the
        option `could_mean`.
        """
        absent = [path for path in self.by_path if _first_at(path, items) is MISSING]
        if not absent:
            return
        known = {path: value for item in items for path, value in entries_in(item)}
        unnamed = [path for path in known if not self.matches(path) and could_mean(known[path])]
        others = tuple(map(".".join, unnamed))
        for path in absent:
            problem = self._near_miss(path, known, others)
            if not problem and not may_be_absent(path):
                problem = suggest(".".join(path), [".".join(each) for each in known])
                problem += _IF_ABSENT.get(self.option, "")
            if problem:
                raise KeyError(f"{self.option} names {show_path(path)}, which is no key. {problem}")

    def _near_miss(self, path: Path, known: dict[Path, object], others: Sequence[str]) -> str:
        """Return a sentence on what the absent `path` was probably meant to name, or nothing."""
        text = self._texts.get(path)
        parts = path if text is None else re.split(r"[,\s]+", text.strip())
        is_in_leaf = _is_leaf(known.get(path[:1]))
        if len(parts) > 1 and (is_in_leaf or any((part,) in known for part in parts[1:])):
            return f"For several keys, pass a list: {list(parts)}"
        takes_patterns = isinstance(self, Selector)
        if text is not None and takes_patterns and _LOOKS_LIKE_PATTERN.search(text):
            return f"For a pattern, pass re.compile({_as_pattern(text)!r})"
        for depth in range(1, len(path)):
            if takes_patterns and _is_leaf(known.get(path[:depth])):
                return f"{show_path(path[:depth])} has no entries of its own, so name it whole"
        name = ".".join(path)
        matched = text and next(filter(re.compile(_as_pattern(text)).match, others), None)
        if not (meant := _close_spelling(name, others) or matched):
            return ""
        if not takes_patterns:
            return f"Did you mean {meant!r}? If not, name {meant!r} in {self.option} too"
        as_pattern = f" For all keys that start so, pass re.compile({name!r})." if matched else ""
        alone = f"re.compile({re.escape(name) + '$'!r})"
        return f"Did you mean {meant!r}?{as_pattern} To leave {meant!r} as it is, pass {alone}"


class Selector(Names[bool]):
    """An option that only picks entries, and also takes patterns.

    Attributes:
        is_set: Whether the user passed the option, even as an empty list.
        names: The option as a list.
    """

    def __init__(self, option: str, names: NameList) -> None:
        self.is_set = names is not None
        is_one = isinstance(names, (str, re.Pattern)) or (isinstance(names, tuple) and names)
        try:
            self.names: list[Any] = [names] if is_one else list(names or ())  # type: ignore[arg-type]
            keys = [name for name in self.names if not isinstance(name, re.Pattern)]
            super().__init__(option, dict.fromkeys(keys, True))
        except TypeError:
            raise TypeError(
                f"{option} takes a key, a path, a compiled pattern or a list of them, got {names!r}"
            ) from None
        self.patterns = [name for name in self.names if isinstance(name, re.Pattern)]

    def reaches_under(self, path: Path) -> bool:
        """Return whether the option may name something inside the entry at `path`."""
        return bool(self.patterns) or path in self._keys_by_node


def _is_leaf(value: object) -> bool:
    """Return whether `value` cannot have entries. None may stand for a missing nested batch."""
    return not (has_keys(value) or is_none(value))


def _members(value: object) -> Entries:
    """Return the entries of `value`. A leaf has none, and nor has a dict with other keys."""
    try:
        return entries_of(value) if has_keys(value) else {}
    except TypeError:
        return {}


def _first_at(path: Path, items: Sequence[object]) -> object:
    """Return the value at `path` in the first item that has one, or `MISSING`."""
    for value in items:
        for key in path:
            value = _members(value).get(key, MISSING)
        if value is not MISSING:
            return value
    return MISSING


def entries_in(value: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """Yield the path and the value of each entry of a batch, mapping or structure, at any depth."""
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    for key, member in _members(value).items():
        yield (*path, key), member
        yield from entries_in(member, (*path, key))


def _path_spelt_by(text: str, items: Sequence[object]) -> Path:
    """Return the path for a dotted string. A key that has the dots itself comes first.

    If no item has the entry, the string is split unless the keys beside it have dots.
    """
    parts, nodes = text.split("."), [_members(item) for item in items]
    for count in range(len(parts), 0, -1):
        key, rest = ".".join(parts[:count]), ".".join(parts[count:])
        if inner := [node[key] for node in nodes if key in node]:
            if count == len(parts):
                return (key,)
            if not all(map(_is_leaf, inner)):
                return (key, *_path_spelt_by(rest, inner))
    has_dotted_keys = any("." in key for node in nodes for key in node)
    return (text,) if has_dotted_keys else tuple(parts)


def _as_pattern(text: str) -> str:
    """Return `text` if it is a regular expression, and else the one for a glob such as "*.id"."""
    try:
        return re.compile(text).pattern
    except re.error:
        return ".*".join(map(re.escape, text.split("*"))) + "$"


def _close_spelling(name: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that `name` misspells, or is with keys left out.

    Other digits make another key.
    """
    by_spelling = _index_by_spelling(names)
    close = {other for spelling in _spellings(name) for other in by_spelling.get(spelling, ())}
    letters = _DIGITS.sub("", name)
    return min((other for other in close if _DIGITS.sub("", other) != letters), default=None)


@lru_cache(maxsize=16)
def _index_by_spelling(names: Collection[str]) -> dict[str, list[str]]:
    index: dict[str, list[str]] = {}
    for name in names:
        endings = [name[i + 1 :] for i, letter in enumerate(name) if letter == "."]
        keys = name.split(".")
        skipping = [".".join(keys[:i] + keys[i + 1 :]) for i in range(1, len(keys) - 1)]
        for spelling in {*_spellings(name), *[f".{each}" for each in endings + skipping]}:
            index.setdefault(spelling, []).append(name)
    return index


def _spellings(name: str) -> set[str]:
    """Return variants of `name`, of which a misspelling is sure to share one.

    They are the name with a letter or two left out of its last key: "obs.imgae" and "obs.image"
    share "obs.imge". So does a name that is only the end of a path.
    """
    parent, dot, key = name.lower().rpartition(".")
    variants = {key, "".join(sorted(key))} if len(key) < _SHORT_KEY else {key}
    omissions = 0 if len(key) < _SHORT_KEY else 1 if len(key) < _LONG_KEY else 2
    for _ in range(omissions):
        variants |= {each[:i] + each[i + 1 :] for each in variants for i in range(len(each))}
    whole = name.lower()
    shortened = {whole[:i] + whole[i + 1 :] for i in range(len(parent) + len(dot))}
    return {parent + dot + variant for variant in variants} | shortened | {f".{name}"}


def filter_keys(node: object, include: Selector, exclude: Selector, path: Path = ()) -> object:
    """Return the sample `node` without the entries that the filters drop, or itself if none.

    A mapping or a structure that loses some members becomes a dict. If it loses all, it is dropped.
    """
    if len(path) >= MAX_DEPTH:
        raise too_deep()
    entries, kept = entries_of(node), {}
    for key, value in entries.items():
        where = (*path, key)
        if exclude.matches(where):
            continue
        is_included = not include.is_set or include.matches(where)
        rest = _EVERYTHING if is_included else include
        if (rest.reaches_under(where) or exclude.reaches_under(where)) and _members(value):
            value = filter_keys(value, rest, exclude, where)
            is_included = bool(entries_of(value))
        if is_included:
            kept[key] = value
    if len(kept) == len(entries) and all(kept[key] is entries[key] for key in kept):
        return node
    return untyped(kept, node._shape) if isinstance(node, Node) and is_mapping(node) else kept


_EVERYTHING: Final = Selector("include", None)
