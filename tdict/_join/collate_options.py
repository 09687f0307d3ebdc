"""The options of `collate`, as keyword types and in checked form."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

from .._tree.casting import fill_value
from .._tree.errors import add_path, check_choice, show_some, suggest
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
        pad_side: Side = "right",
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
            if path in self.pads.by_path:
                try:
                    fill_value(self.pads.by_path[path].value, asked)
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

    def resolve_names(self, samples: Sequence[object], joiner: Joiner) -> None:
        """Find the entries that all the options name in `samples`, or raise KeyError."""

        def is_optional_pad(path: Path) -> bool:
            return (rule := self.pads.by_path.get(path)) is not None and not rule.required

        joiner.resolve_names(samples, is_optional_pad)
        for selector in (self.include, self.as_list, self.as_ragged):
            if selector.by_path:
                selector.resolve(samples)
                selector.check(samples, lambda path: is_optional_pad(path) or joiner.may_lack(path))
        self.exclude.resolve(samples)
        self.exclude.check(samples, lambda _: True)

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
