"""The options of `collate`, as keyword types and in checked form."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

from .._tree.casting import fill_value
from .._tree.errors import add_path, check_choice, show_some, suggest, warn
from .._tree.node import Path
from .._tree.values import entries_of, is_mapping
from .casts import Casts, Dtypes
from .fill import Fills, FillValues
from .filters import Matcher, Patterns, filter_keys, matcher
from .joiner import KEY_MODES, KeyMode
from .pad.options import Padding, PadOptions, Pads, Side
from .samples import check_names

S = TypeVar("S")


class CollateOptions(PadOptions, total=False):
    """The types of the keywords of `NestedBatch.collate`, whose docstring explains them."""

    pad: Padding
    key_mode: KeyMode
    fill: Fills
    dtype: Dtypes
    include: Patterns
    exclude: Patterns
    as_list: Patterns
    as_ragged: Patterns
    ragged: Literal["list", "error"]
    names: Sequence[str] | None


class Options:
    """The options of one call of `collate`, checked. `pads` has state, so do not reuse them.

    Attributes:
        pads: The four padding options.
        key_mode: What to do with a key that only some samples have.
        names: The keys for samples that are plain tuples.
        dtype: The `dtype=` option as the user passed it.
        fill: The fill values by path, or None.
        keeps_ragged: Whether unequal shapes become a list column. Otherwise they raise.
        include: Matches the paths to keep.
        exclude: Matches the paths to drop, even if `include` matches them.
        as_list: Matches the paths that must become list columns.
        as_ragged: Matches the paths that must become `Ragged`.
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
        include: Patterns = None,
        exclude: Patterns = None,
        as_list: Patterns = None,
        as_ragged: Patterns = None,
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
        self.fill = None if fill is None else FillValues(fill).by_path
        self.keeps_ragged = ragged == "list"
        self.include = matcher("include", include)
        self.exclude = matcher("exclude", exclude)
        self.as_list = matcher("as_list", as_list)
        self.as_ragged = matcher("as_ragged", as_ragged)

    @staticmethod
    def check(options: CollateOptions) -> dict[str, Any]:
        """Check `options`, and return a copy that can be reused, with iterators made into lists."""
        kept = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        Options(**kept)  # type: ignore[arg-type]
        return kept

    def filter(self, samples: Sequence[S]) -> Sequence[S]:
        """Return `samples` without the entries that `include` and `exclude` drop.

        Return the same sequence if neither option is set. Warn if they leave no key, unless
        `exclude` names each key in full.
        """
        include, exclude = self.include, self.exclude
        if not (include.is_set or exclude.is_set):
            return samples
        kept = [filter_keys(sample, include, exclude, (), not include.is_set) for sample in samples]
        if not any(map(entries_of, kept)) and _has_unnamed_leaf(samples[0], exclude):
            warn(
                "include and exclude leave no keys. They are regular expressions, matched from the "
                "start of the dotted path. The keys are: "
                f"{show_some(map(repr, entries_of(samples[0])))}"
            )
        return cast(Sequence[S], kept)


def _has_unnamed_leaf(value: object, exclude: Matcher, path: Path = ()) -> bool:
    """Return whether `value`, which lies at `path`, has a leaf that `exclude` does not name."""
    if exclude.names(path):
        return False
    members = entries_of(value).items() if is_mapping(value) else None
    return members is None or any(_has_unnamed_leaf(v, exclude, (*path, k)) for k, v in members)
