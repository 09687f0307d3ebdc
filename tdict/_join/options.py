"""The options of collate."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

from .._tree.errors import check_choice, suggest
from .filters import Patterns, filter_keys, matcher
from .gaps import Fills, Gaps
from .pad import Padding, PadOptions, Pads, Side
from .walk import KEY_MODES, KeyMode

S = TypeVar("S")


class CollateOptions(PadOptions, total=False):
    pad: Padding
    key_mode: KeyMode
    fill: Fills
    include: Patterns
    exclude: Patterns
    as_list: Patterns
    as_ragged: Patterns
    ragged: Literal["list", "error"]
    names: Sequence[str] | None


class Options:
    """The options of one call of `collate`, checked."""

    def __init__(
        self,
        *,
        pad: Padding = None,
        pad_side: Side = "right",
        pad_to_multiple_of: int | None = None,
        mask: bool | str = False,
        key_mode: KeyMode = "same",
        fill: Fills = None,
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
        self.key_mode, self.names = key_mode, names
        self.fill = None if fill is None else Gaps(fill).by_path
        self.keeps_ragged = ragged == "list"
        self.include = matcher("include", include)
        self.exclude = matcher("exclude", exclude)
        self.filters = self.include.is_given or self.exclude.is_given
        self.as_list = matcher("as_list", as_list)
        self.as_ragged = matcher("as_ragged", as_ragged)

    @staticmethod
    def check(options: CollateOptions) -> dict[str, Any]:
        """Options that are known to be good, and can be used again and again."""
        kept = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        Options(**kept)  # type: ignore[arg-type]
        return kept

    def filter(self, sample: S) -> S:
        return cast(
            S, filter_keys(sample, self.include, self.exclude, (), not self.include.is_given)
        )
