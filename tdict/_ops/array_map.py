"""A row map for copies that torch and NumPy each have a function for, such as `roll`."""

from collections.abc import Callable, Sequence

from torch import Size, Tensor

from .._arrays.backend import Ndarray
from .._arrays.segments import as_bits
from .._tree.rowmaps import RowMap


class ArrayMap(RowMap):
    """A row map that calls one function on tensors and another on ndarrays. Both must copy.

    Unlike a gather, it needs no index, which would have to be uploaded to a GPU.

    Attributes:
        _on_tensor: Rearranges the leading dimensions of a tensor.
        _on_ndarray: Does the same to an ndarray.
    """

    def __init__(
        self,
        source: Size,
        shape: Sequence[int],
        on_tensor: Callable[[Tensor], Tensor],
        on_ndarray: Callable[[Ndarray], Ndarray],
    ) -> None:
        self.source, self.shape = source, Size(shape)
        self._on_tensor, self._on_ndarray = on_tensor, on_ndarray

    def tensor(self, tensor: Tensor) -> Tensor:
        bits = as_bits(tensor)
        result = self._on_tensor(bits).contiguous()
        return result if bits is tensor else result.view(tensor.dtype)

    def array(self, array: Ndarray) -> Ndarray:
        result = self._on_ndarray(array)
        return result if result.flags.c_contiguous else result.copy()
