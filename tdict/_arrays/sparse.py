"""Taking rows of sparse tensors, for which torch offers only a gather along one dimension."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Size, Tensor


def take_sparse(tensor: Tensor, ndim: int, positions: Sequence[int], shape: Size) -> Tensor:
    """Return the rows at `positions`, with `shape` in place of the first `ndim` dimensions.

    Positions count the rows of those dimensions in C order. A CSR or CSC tensor keeps its layout if
    the result has two sparse dimensions. A single row with no sparse dimension left is dense. Any
    other result is a COO tensor.
    """
    coo = tensor.to_sparse_coo().coalesce()
    if coo.sparse_dim() < ndim:
        coo = coo.to_dense().to_sparse(ndim)
    index, trailing = coo.indices(), coo.shape[ndim:]
    rows = index.new_zeros(index.shape[1])
    for size, axis in zip(coo.shape[:ndim], index, strict=False):
        rows = rows * size + axis
    flat = _build([rows, *index[ndim:]], coo.values(), (prod(coo.shape[:ndim]), *trailing))
    wanted = torch.tensor(positions, dtype=torch.int64, device=coo.device)
    picked = flat.index_select(0, wanted).coalesce()
    index = picked.indices()
    axes = [index[0] // max(prod(shape[d + 1 :]), 1) % max(size, 1) for d, size in enumerate(shape)]
    if not axes and len(index) == 1:  # one row, with no sparse dimension left
        return picked.to_dense()[0]
    result = _build([*axes, *index[1:]], picked.values(), (*shape, *trailing)).coalesce()
    keeps_layout = (
        tensor.layout in (torch.sparse_csr, torch.sparse_csc) and result.sparse_dim() == 2
    )
    return result.to_sparse(layout=tensor.layout) if keeps_layout else result


def _build(axes: list[Tensor], values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(torch.stack(axes), values, tuple(shape), check_invariants=False)
