"""Reading a large array in blocks, so that temporary arrays stay small."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Final, cast

from torch import Tensor, is_grad_enabled

from .backend import A
from .memory import byte_strides, has_address
from .torch_private import is_traced

# Elements in a block. As float64, they take 2 MB.
BLOCK_SIZE: Final = 1 << 18
# Merging a block's result costs several passes over it, so a block reduces this many terms.
_MIN_TERMS: Final = 16


def can_split(array: A) -> bool:
    """Return whether `array` may be read in blocks.

    A tracer would record every block, and autograd would make a full-size gradient for each.
    """
    if not isinstance(array, Tensor):
        return True
    needs_grad = array.requires_grad and is_grad_enabled()
    return has_address(array) and not (needs_grad or is_traced())


def iter_blocks(
    array: A, dims: Sequence[int], size: int
) -> Iterator[tuple[tuple[slice, ...], Iterator[A]]]:
    """Cut `array` into views of at most `size` elements, grouped for a reduction over `dims`.

    Yield an index into the result, which lacks `dims`, and the blocks that this part of the result
    depends on. Blocks keep all dimensions, and are as compact in memory as the strides allow.

        for place, blocks in iter_blocks(array, [0], BLOCK_SIZE):
            result[place] = sum(block.sum(0) for block in blocks)

    An empty array has no blocks.
    """
    shape, strides = array.shape, byte_strides(array)
    if 0 in shape:
        return
    cuts: dict[int, list[slice]] = {}
    for dim in sorted(range(len(shape)), key=lambda dim: abs(strides[dim])):
        terms_left = prod([shape[other] for other in dims if other not in cuts])
        room = size if dim in dims else max(size // min(terms_left, _MIN_TERMS), 1)
        step = min(shape[dim], room)
        cuts[dim] = [slice(start, start + step) for start in range(0, shape[dim], step)]
        size //= step
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    for place in product(*[cuts[dim] for dim in kept]):
        chosen = cuts | {dim: [cut] for dim, cut in zip(kept, place, strict=True)}
        indices = product(*[chosen[dim] for dim in range(len(shape))])
        yield place, (cast(A, array[index]) for index in indices)
