"""The options of collate."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, cast

from .._arrays.dtypes import is_number
from .._tree.admit import as_int, as_path
from .._tree.errors import check_choice, suggest
from .._tree.kind import describe, is_mapping
from .filters import Patterns, filter_keys, matcher
from .gaps import Fills, Gaps
from .walk import KEY_MODES, KeyMode

S = TypeVar("S")

Pad = complex | Mapping[Any, complex] | None


class CollateOptions(TypedDict, total=False):
    pad: Pad
    pad_side: Literal["right", "left"]
    pad_to_multiple_of: int | None
    mask: bool
    key_mode: KeyMode
    fill: Fills
    include: Patterns
    exclude: Patterns
    as_list: Patterns
    ragged: Literal["list", "error"]
    names: Sequence[str] | None


class Options:
    """The options of `collate`, checked."""

    def __init__(
        self,
        *,
        pad: Pad = None,
        pad_side: str = "right",
        pad_to_multiple_of: int | None = None,
        mask: bool = False,
        key_mode: KeyMode = "same",
        fill: Fills = None,
        include: Patterns = None,
        exclude: Patterns = None,
        as_list: Patterns = None,
        ragged: str = "list",
        names: Sequence[str] | None = None,
        **unknown: object,
    ) -> None:
        for name in unknown:
            known = suggest(name, CollateOptions.__annotations__, "options")
            raise TypeError(f"collate has no option {name!r}. {known}")
        check_choice("pad_side", pad_side, ("right", "left"))
        check_choice("ragged", ragged, ("list", "error"))
        check_choice("key_mode", key_mode, KEY_MODES)
        by_key: Any = pad if is_mapping(pad) else {}
        self.pad_by_key = {as_path(key): value for key, value in by_key.items()}
        self.pad_all: Any = None if by_key is pad else pad
        for value in [*by_key.values(), self.pad_all or 0]:
            if not is_number(value):
                raise TypeError(f"pad takes a number, or numbers by key, got {describe(value)}")
        self.multiple = 1 if pad_to_multiple_of is None else as_int(pad_to_multiple_of)
        if self.multiple < 1:
            raise ValueError(f"pad_to_multiple_of must be positive, got {pad_to_multiple_of}")
        if pad_to_multiple_of is not None and not by_key:
            raise ValueError(
                "pad_to_multiple_of needs pad by key, as in pad={'input_ids': 0}, or it would "
                "stretch entries of a fixed size too"
            )
        if mask and pad is None:
            raise ValueError("mask=True marks what is not padding, so it needs pad=")
        self.left, self.mask, self.key_mode, self.names = pad_side == "left", mask, key_mode, names
        self.fill = None if fill is None else Gaps(fill).by_path
        self.keeps_ragged = ragged == "list"
        self.include = matcher("include", include)
        self.exclude = matcher("exclude", exclude)
        self.filters = self.include.is_given or self.exclude.is_given
        self.as_list = matcher("as_list", as_list)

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
