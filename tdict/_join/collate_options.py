"""The options of `collate`, as keyword types and in checked form."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

from .._tree.casting import fill_value
from .._tree.errors import add_path, check_choice, show_path, show_some, suggest
from .._tree.node import Path
from .._tree.values import entries_of
from .casts import Casts, Dtypes
from .fill import Fills, FillValues
from .joiner import KEY_MODES, Joiner, KeyMode
from .names import NameList, Selector, filter_keys
from .pad.options import Padding, PadOptions, Pads, Side
from .samples import check_names

S = TypeVar("S")


class CollateOptions(PadOptions, total=False):
    """The types of the keywords of `NestedBatch.collate`, whose docstring explains them."""

    pad: Padding
    key_mode: KeyMode
    fill: Fills
    dtype: Dtypes
    include: NameList
    exclude: NameList
    as_list: NameList
    as_ragged: NameList
    ragged: Literal["list", "error"]
    names: Sequence[str] | None


class Options:
    """The options of one call of `collate`, checked. `pads` has state, so do not reuse them.

    Attributes:
        pads: The four padding options.
        key_mode: What to do with a key that only some samples have.
        names: The keys for samples that are plain tuples.
        dtype: The `dtype=` option as the user passed it.
        fill: The `fill=` option as the user passed it.
        keeps_ragged: Whether unequal shapes become a list column. Otherwise they raise.
        include: The entries to keep.
        exclude: The entries to drop, even if `include` matches them.
        as_list: The entries that must become list columns.
        as_ragged: The entries that must become `Ragged`.
    """

    def __init__(
        self,
        *,
        pad: Padding = None,
        pad_side: Side | None = None,
        pad_to_multiple_of: int | None = None,
        mask: bool | str = False,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        dtype: Dtypes = None,
        include: NameList = None,
        exclude: NameList = None,
        as_list: NameList = None,
        as_ragged: NameList = None,
        ragged: str = "list",
        names: Sequence[str] | None = None,
        **unknown: object,
    ) -> None:
        for name in unknown:
            known = suggest(name, CollateOptions.__annotations__, "options")
            raise TypeError(f"collate has no option {name!r}. {known}")
        check_choice("ragged", ragged, ("list", "error"))
        check_choice("key_mode", key_mode, KEY_MODES)
        self.pads = Pads(pad, pad_side, pad_to_multiple_of, mask)
        check_names(names)
        self.key_mode, self.names, self.dtype = key_mode, names, dtype
        for path, asked in () if dtype is None else Casts(dtype).by_path.items():
            if rule := self.pads.named(path):
                try:
                    fill_value(rule.value, asked)
                except ValueError as error:
                    raise add_path(error, *path) from None
        FillValues(fill)
        self.fill = fill
        self.keeps_ragged = ragged == "list"
        self.include = Selector("include", include)
        self.exclude = Selector("exclude", exclude)
        self.as_list = Selector("as_list", as_list)
        self.as_ragged = Selector("as_ragged", as_ragged)

    @staticmethod
    def check(options: CollateOptions) -> dict[str, Any]:
        """Check `options`, and return a copy that can be reused, with iterators made into lists."""
        kept = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        Options(**kept)  # type: ignore[arg-type]
        return kept

    def resolve_names(self, samples: Sequence[object], ndim: int, joiner: Joiner) -> None:
        """Find the entries that all the options name in `samples`, or raise.

        `ndim` is 1 if the samples are the rows of the one batch in `samples`, and otherwise 0.
        """
        pads = self.pads
        pads.names.resolve(samples)
        joiner.resolve_names(samples, pads.is_optional)
        for selector in (self.include, self.as_list, self.as_ragged):
            if selector.by_path:
                selector.resolve(samples)
                selector.check(
                    samples, lambda path: pads.is_optional(path) or joiner.may_lack(path)
                )
        self.exclude.resolve(samples)
        self.exclude.check(samples, lambda _: True)
        for path, rule in pads.names.by_path.items():
            self._check_is_padded(path, rule.required)
        pads.resolve_names(samples, ndim, joiner.may_lack)

    def _check_is_padded(self, path: Path, is_required: bool) -> None:
        """Raise if another option would keep the entry at `path` from being padded."""
        above = [path[:depth] for depth in range(1, len(path) + 1)]
        if any(map(self.as_list.matches, above)):
            message = "both pad and as_list name this key. Take it out of one of them"
            raise add_path(ValueError(message), *path)
        is_included = any(map(self.include.matches, above)) or self.include.keys_under(path)
        is_dropped = any(map(self.exclude.matches, above)) or (
            self.include.is_set and not is_included
        )
        if is_dropped and is_required:
            raise KeyError(
                f"pad names {show_path(path)}, but include or exclude drops it. Take it out of "
                "pad, or use Pad(required=False)"
            )

    def filter(self, samples: Sequence[S]) -> Sequence[S]:
        """Return `samples` without the entries that `include` and `exclude` drop.

        Return the same sequence if neither option is set.
        """
        include, exclude = self.include, self.exclude
        if not (include.is_set or exclude.is_set):
            return samples
        kept = [filter_keys(sample, include, exclude) for sample in samples]
        if (include.patterns or exclude.patterns) and not any(map(entries_of, kept)):
            raise ValueError(
                "include and exclude leave no keys. A pattern is matched from the start of the "
                f"dotted path. The keys are: {show_some(map(repr, entries_of(samples[0])))}"
            )
        return cast(Sequence[S], kept)
