"""The public `Pad`, and the checked form of a call's padding options."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Final, Literal, TypedDict

import numpy as np
from torch import Tensor

from .._arrays.backend import is_array, is_numeric, to_tensor
from .._arrays.dtypes import is_number
from .._tree.coerce import as_int, check_sizes
from .._tree.errors import AtKey, add_path, check_choice, show_path, show_some, suggest
from .._tree.kind import KINDS
from .._tree.node import Node, Path, Struct, set_groups, untyped
from .._tree.values import describe, holds_rows, unwrap
from .names import Names

Side = Literal["right", "left"]
_SIDES: Final = ("right", "left")
FLAG_TYPES: Final = (bool, np.bool_)


@dataclasses.dataclass(frozen=True)
class Pad:
    """How to pad one entry, for use in `pad=` in place of a number.

    `collate`, `collator`, `cat` and `to_padded` all take a `Pad`. It is a frozen dataclass, whose
    attributes are its arguments.

    A shape does not show what its dimensions mean, so pass `dim` if a sample has more than one:

    - `dim=0` for a sequence of items, such as `(boxes, 4)` or `(frames, features)`
    - `dim=-1` for `(channels, time)`
    - `dim=(-2, -1)` for `(channels, height, width)`
    - `dim=(-3, -2)` for `(height, width, channels)`

    A mask, a length or a multiple on such samples raises ValueError without `dim`. The rows of a
    `Ragged` need none, since they show which dimension varies.

    The rare cases:

    - The samples must agree outside `dim`, or the call raises ValueError. So convert mono and
      stereo clips to the same number of channels first. A bare pad value, as in `pad=0`, instead
      pads every dimension that differs.
    - If a sample lacks the entry and `fill` supplies it, the whole row holds the fill value. The
      row's mask is false.
    - An empty list has no dtype and no trailing shape. If all rows are empty lists, the entry takes
      the dtype of `value`, and has no trailing dimensions. To keep both, give an empty row as an
      array, such as `torch.zeros(0, 4)`. The `dtype` option of `collate` sets only the dtype.
    - `to_ragged(key, mask=mask_key)` removes padding only from the first dimension of each row. If
      you padded another dimension, move it to the front first.

    Args:
        value: The number that fills the padding. The entry keeps its dtype, and the call raises
            ValueError if that dtype cannot hold `value`.
        dim: The dimension to pad, or a sequence of them, counted in one sample. The default is
            the first.
        side: Where the padding goes: "right" or "left". If it is None, the call's `pad_side`
            applies.
        length: The size to pad to: one int, or one for each dimension in `dim`. The default is the
            size of the longest sample. A longer sample raises ValueError, unless `truncate` is set.
        multiple_of: Rounds the size up to a multiple, after `length` is applied. It is one int, or
            one for each dimension in `dim`. If it is None, and `pad` names the key, the call's
            `pad_to_multiple_of` applies.
        truncate: The side to cut from a sample that is longer than `length`: "right" or "left". To
            cut long text but pad only to the longest sample, truncate in the tokenizer instead.
        mask: Adds a boolean entry over the dimensions in `dim`, which is true on data and false on
            padding. True names the entry `<key>_mask`, and a string gives it that name. If `mask`
            is False, the call's `mask` applies.
        required: If False, all samples may lack the key, as a test set lacks labels. Otherwise the
            call then raises KeyError.

    Raises:
        TypeError: `value` is not a number, a size or a dimension is not an int, or `mask` is not a
            bool or a name.
        ValueError: A side is unknown, `dim` is empty or repeats a dimension, a size is out of
            range, the sizes do not match `dim` in number, or `truncate` is set without `length`.

    Examples:
        >>> samples = [{"audio": torch.ones(2, 3)}, {"audio": torch.ones(2, 1)}]
        >>> NestedBatch.collate(samples, pad={"audio": Pad(0.0, dim=-1, mask="real")})["real"]
        tensor([[ True,  True,  True],
                [ True, False, False]])

        >>> samples = [{"ids": [1] * n, "image": torch.ones(3, 10 * n, 20)} for n in (2, 6)]
        >>> NestedBatch.collate(samples, pad={
        ...     "ids": Pad(0, length=4, truncate="right"),
        ...     "image": Pad(0.0, dim=(-2, -1), multiple_of=32, mask=True),
        ...     "labels": Pad(-100, required=False),
        ... })
        NestedBatch(batch_size=[2])
          ids: i64[2, 4]
          image: f32[2, 3, 64, 32]
          image_mask: bool[2, 64, 32]
    """

    value: complex = 0
    _: dataclasses.KW_ONLY
    dim: int | Sequence[int] | None = None
    side: Side | None = None
    length: int | Sequence[int] | None = None
    multiple_of: int | Sequence[int] | None = None
    truncate: Side | None = None
    mask: bool | str = False
    required: bool = True

    def __post_init__(self) -> None:
        if not is_number(self.value):
            raise TypeError(f"Pad takes a number to fill with, got {describe(self.value)}")
        check_choice("side", self.side, (*_SIDES, None))
        check_choice("truncate", self.truncate, (None, *_SIDES))
        PadRule(self, is_named=False)  # which checks the dimensions and the sizes
        if self.truncate and self.length is None:
            raise ValueError("truncate names the side to cut, so it needs the length to cut to")
        if not isinstance(self.mask, (bool, str)) or self.mask == "":
            raise TypeError(f"mask is True, or a name for the mask, got {self.mask!r}")

    def __setstate__(self, state: dict[str, object]) -> None:
        """Load a pickle. Version 0.3 marked an option that was left out with a flag, not None."""
        for name, flag in (("side", "_follows_pad_side"), ("dim", "_assumes_dim")):
            if state.pop(flag, False):
                state[name] = None
        vars(self).update(state)


def _ints(name: str, option: object, count: int = 1) -> tuple[int, ...]:
    """Return the option called `name` as ints. A single one is repeated `count` times."""
    parts = option if isinstance(option, Sequence) else [option] * count
    if any(isinstance(part, FLAG_TYPES) for part in parts):
        raise TypeError(f"{name} takes a number, got {option}. Pass an int, or leave it out")
    try:
        return tuple(map(as_int, parts))
    except TypeError:
        raise TypeError(f"{name} must be an int or a sequence of ints, got {option!r}") from None


def _sizes(name: str, option: object, count: int, least: int) -> tuple[int, ...]:
    """Return one size of `least` or more for each of `count` dimensions, or `()` for None."""
    if option is None:
        return ()
    sizes = _ints(name, option, count)
    if count == 1 < len(sizes):
        raise ValueError(
            f"{name}={option!r} has {len(sizes)} sizes, but dim names one dimension. Name one for "
            f"each size: add dim={tuple(range(-len(sizes), 0))} for the last {len(sizes)}"
        )
    if len(sizes) != count or min(sizes) < least:
        raise ValueError(f"{name} must be {least} or more, once or for each of dim, got {option!r}")
    check_sizes(name, sizes)
    return sizes


class PadRule:
    """How to pad one entry: a `Pad` or a bare pad value, merged with the call's other options.

    Attributes:
        value: The pad value.
        dims: The dimensions to pad, counted in one row. They may be negative.
        left: Whether the padding goes before the data.
        lengths: The size to pad each of `dims` to, or `()` for the longest row's.
        multiples: What to round each of those sizes up to a multiple of, or `()`.
        truncate: The side to cut from a row that exceeds `lengths`, or None to raise.
        mask: The name of the mask, True for a default name, or False for no mask.
        required: Whether it is an error if no item has the key.
        is_named: Whether `pad=` names the key. If not, the rule is for all entries that can be
            padded.
        grows_all: Whether to pad every dimension that differs, as a bare pad value does.
        assumes_dim: Whether `dims` is `(0,)` only because the user named none.
    """

    def __init__(
        self, option: object, is_named: bool, side: Side | None = None, multiple: int | None = None
    ) -> None:
        if not (is_number(option) or isinstance(option, Pad)):
            raise TypeError(f"pad takes a number or a Pad, or those by key, got {describe(option)}")
        pad = option if isinstance(option, Pad) else _BARE
        self.value = option.value if isinstance(option, Pad) else option
        self.dims = dims = (0,) if pad.dim is None else _ints("dim", pad.dim)
        if not dims or len(set(dims)) < len(dims):
            raise ValueError(f"dim must be one or more distinct dimensions, got {pad.dim!r}")
        multiple_of = multiple if pad.multiple_of is None else pad.multiple_of
        self.lengths = _sizes("length", pad.length, len(dims), 0)
        self.multiples = _sizes("multiple_of", multiple_of, len(dims), 1)
        self.left = (pad.side or side) == "left"
        self.truncate, self.mask, self.required = pad.truncate, pad.mask, pad.required
        self.is_named, self.grows_all = is_named, pad is not option
        self.assumes_dim = pad.dim is None

    def replace(self, **changes: object) -> "PadRule":
        """Return a copy with these attributes changed."""
        rule = copy.copy(self)
        vars(rule).update(changes)
        return rule


Padding = complex | Pad | Mapping[Any, complex | Pad] | None


class PadOptions(TypedDict, total=False):
    """The types of the keywords that go with `pad=` in `collate`, `cat` and `to_padded`."""

    pad_side: Side
    pad_to_multiple_of: int | None
    mask: bool | str


class Pads:
    """The padding options of one call, checked, and the masks that the call has made so far.

    Attributes:
        names: The rule for each key that `pad=` names.
        others: The rule for all other keys, from a single pad value or the key `...`. May be None.
        is_set: Whether the user passed `pad=`.
        mask_name: The `mask=` option, if it is a name.
        masks: The masks for `finish` to add, each as (entry's path, `PadRule.mask`, mask).
    """

    def __init__(
        self,
        pad: Padding,
        pad_side: Side | None = None,
        pad_to_multiple_of: int | None = None,
        mask: bool | str = False,
        **unknown: object,
    ) -> None:
        for name in unknown:
            known = suggest(name, PadOptions.__annotations__, "padding options")
            if name in Pad.__annotations__:
                known = f"It is an option of Pad: pass Pad({name}=...) in place of the pad value"
            raise TypeError(f"there is no option {name!r}. {known}")
        check_choice("pad_side", pad_side, (*_SIDES, None))
        by_key = dict(pad) if isinstance(pad, Mapping) else {} if pad is None else {...: pad}
        if isinstance(flag := by_key.get(...), FLAG_TYPES):
            raise TypeError(
                f"pad is the value to fill with, got {flag}. Pass a number, as in pad=0, or leave "
                "pad out for no padding"
            )
        if pad is None and pad_side:
            raise ValueError('pad_side does nothing without pad=. Add pad={"ids": 0}, or drop it')
        if {"left", None} <= {getattr(each, "side", None) or pad_side for each in by_key.values()}:
            raise ValueError(
                "pad puts one key's padding on the left, and gives no side for another, so a mask "
                'or labels would not line up. Pass pad_side="left", or "right" if that is meant'
            )
        is_flag = isinstance(mask, (int, np.bool_)) and mask in (0, 1)
        if not (is_flag or isinstance(mask, str | None)):
            hint = f". To pad with {mask}, write pad={{key: {mask}}}" if is_number(mask) else ""
            raise TypeError(f"mask is True, or a name for the mask, got {mask!r}{hint}")
        if mask and pad is None:
            raise ValueError("mask=True marks what is not padding, so it needs pad=")
        self.is_set, self.mask_name = pad is not None, mask if isinstance(mask, str) else None
        self.masks: list[tuple[Path, bool | str, Tensor]] = []
        self.others = None
        if ... in by_key:
            self.others = PadRule(by_key.pop(...), is_named=False, side=pad_side)
        if pad_to_multiple_of is not None:
            self._check_multiple(pad_to_multiple_of, has_names=bool(by_key))
        rules = {
            key: PadRule(option, is_named=True, side=pad_side, multiple=pad_to_multiple_of)
            for key, option in by_key.items()
        }
        for rule in filter(None, [self.others, *rules.values()]):
            rule.mask = rule.mask or bool(mask)
        self.names = Names("pad", rules)
        self._check_one_mask([path for path, r in self.names.by_path.items() if r.mask is True])

    def _check_multiple(self, multiple: int, has_names: bool) -> None:
        """Raise unless `pad_to_multiple_of` is a size, and it is clear which keys it is for."""
        _sizes("pad_to_multiple_of", multiple, 1, 1)
        if not has_names:
            raise ValueError(
                "pad_to_multiple_of needs pad by key, as in pad={'input_ids': 0}, or it would "
                "stretch entries of a fixed size too. If that is meant, use Pad(multiple_of=)"
            )
        if (others := self.others) and not (others.multiples or others.lengths):
            raise ValueError(
                "pad_to_multiple_of applies only to the keys that pad names. Say what `...` gets: "
                f"Pad({others.value}, multiple_of={multiple}) rounds the other entries up too, "
                f"and Pad({others.value}, multiple_of=1) does not"
            )

    def _check_one_mask(self, paths: list[Path]) -> None:
        """Raise if `mask=` is one name, and the entries at several `paths` would take it."""
        if self.mask_name and len(paths) > 1:
            raise ValueError(
                f"mask={self.mask_name!r} names one mask, but {show_some(map(show_path, paths))} "
                f"are all padded. Give one of them Pad(mask={self.mask_name!r}) in its place, or "
                "pass mask=True for a mask each"
            )

    def resolve_names(
        self, items: Sequence[object], ndim: int, may_lack: Callable[[Path], bool] | None = None
    ) -> None:
        """Find the entries that `pad=` names in `items`, which have `ndim` batch dimensions."""
        if self.names.by_path:
            is_sequence = partial(_has_sequences, ndim=ndim)
            self.names.resolve(items)
            self.names.check(items, may_lack or self.is_optional, is_sequence)
            self.names.spread_over_nodes(items, is_sequence)

    def is_optional(self, path: Path) -> bool:
        """Return whether the rule for `path` lets all items lack it."""
        return self.names.matches(path) and not self.names.value_for(path).required

    def named(self, path: Path) -> PadRule | None:
        """Return the rule that names `path`, or None."""
        return self.names.by_path.get(path)

    def finish(self, batch: Node) -> Node:
        """Return `batch` with the masks added."""
        self._check_one_mask([path for path, name, _ in self.masks if name is True])
        for path, name, mask in self.masks:
            batch = _with_mask(batch, path, self.mask_name if name is True else name, mask)
        return batch


_BARE: Final = Pad()
NO_PADS: Final = Pads(None)


def _has_sequences(entry: object, ndim: int) -> bool:
    """Return whether the rows of `entry`, which has `ndim` batch dimensions, could be padded."""
    row = unwrap(entry) if holds_rows(entry) else None
    while isinstance(row, list) and row and ndim:
        row, ndim = row[0], ndim - 1
    if isinstance(row, list):
        return not any(isinstance(item, str) for item in row[:1])
    return KINDS[type(row)].is_ragged or (is_array(row) and row.ndim > ndim)


def _with_mask(node: Node, path: Path, name: object, mask: Tensor) -> Node:
    """Return a plain batch like `node`, with `mask` added beside the entry at `path`.

    The mask's key is `name` if that is a string, and otherwise `<key>_mask`. If that key is taken,
    its entry is kept if it equals the mask, and ValueError is raised if it does not.
    """
    data = dict(node._data)
    if len(path) > 1 and not isinstance(data[path[0]], Struct):
        with AtKey(path[0]):
            data[path[0]] = _with_mask(data[path[0]], path[1:], name, mask)
    else:  # a structure cannot gain a key, so a member's mask goes beside the structure
        key = name if isinstance(name, str) else "_".join((*path, "mask"))
        old = data.setdefault(key, mask)
        has_same_shape = is_numeric(old) and old.shape == mask.shape
        fits = old is mask or (has_same_shape and to_tensor(old).to(mask.device).eq(mask).all())
        if not fits:
            message = (
                "the mask would overwrite this entry. Exclude it, or leave mask off. If it is the "
                f"samples' own mask, pad it too, by adding {key!r}: 0 to pad"
            )
            raise add_path(ValueError(message), key)
    return set_groups(untyped(data, node._shape, node._nested), node._groups)
