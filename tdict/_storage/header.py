"""Writing a safetensors header, and reading one that may be damaged or hostile."""

import json
from collections.abc import Sequence
from math import prod
from typing import Any, BinaryIO, Final

import torch

from .._arrays.backend import Array
from .._arrays.dtypes import DType
from .._arrays.packing import Form, nbytes_of
from .manifest import TORCH_BY_NAME

# The safetensors package has the same limit.
MAX_HEADER: Final = 100_000_000
MAX_DIMS: Final = 32
_METADATA: Final = "__metadata__"
_ALIGNMENT: Final = 64

_NAMES: Final = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
DTYPES: Final = {
    code: TORCH_BY_NAME[name] for code, name in _NAMES.items() if name in TORCH_BY_NAME
}
CODES: Final[dict[object, str]] = {dtype: code for code, dtype in DTYPES.items()}
FP4_PAIRS: Final = TORCH_BY_NAME.get("float4_e2m1fn_x2")
# The bits per value of dtypes that are narrower than a byte.
_BITS: Final = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}

Entry = tuple[Form, int]  # an array's form, and its offset from the start of the file


def alignment(dtype: DType) -> int:
    """Return the number that the offset of an array of `dtype` must be a multiple of.

    This is the largest power of two, up to 16, that divides the element size. The element size
    itself may be odd, as for text.
    """
    return min(int(dtype.itemsize & -dtype.itemsize), 16)


def file_offsets(arrays: Sequence[Array]) -> tuple[list[int], int]:
    """Return the offset of each array from the end of the header, and the arrays' total size.

    The arrays with the largest alignment come first, so no padding is needed between arrays.
    """
    offsets, total = [0] * len(arrays), 0
    for i in sorted(range(len(arrays)), key=lambda i: -alignment(arrays[i].dtype)):
        offsets[i] = total
        total += arrays[i].nbytes
    return offsets, total


def encode_header(
    names: Sequence[str], forms: Sequence[Form], offsets: Sequence[int], metadata: dict[str, str]
) -> bytes:
    """Return all the bytes before a file's arrays: the header's length, and its padded JSON.

    `names`, `forms` and `offsets` have one item for each array. Offsets count from the header's
    end.
    """
    header: dict[str, Any] = {_METADATA: metadata}
    for name, form, offset in zip(names, forms, offsets, strict=True):
        span = [offset, offset + nbytes_of(form)]
        code, shape = CODES.get(form[0]), list(form[1])
        if form[0] is FP4_PAIRS:  # the format counts single values
            code, shape[-1] = "F4", 2 * shape[-1]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    if len(text) > MAX_HEADER:
        raise ValueError(
            f"the file's header would take {len(text)} bytes, and the limit is {MAX_HEADER}. Pad "
            "ragged arrays into one, or save the batch in several parts"
        )
    return len(text).to_bytes(8, "little") + text


def as_sizes(sizes: Any) -> tuple[int, ...]:
    """Return a list from a file as a shape. Raise ValueError if no array could have that shape."""
    if type(sizes) is not list or len(sizes) > MAX_DIMS:
        raise ValueError(f"a shape must be a list of at most {MAX_DIMS} sizes")
    reach = 1
    for size in sizes:
        if type(size) is not int or size < 0 or (reach := reach * (size or 1)) >= 2**56:
            raise ValueError(f"the shape {str(sizes)[:60]} is impossible")
    return tuple(sizes)


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name appears twice")
    return entries


def parse_json(text: str | bytes) -> Any:
    """Parse untrusted JSON. Raise ValueError if it is malformed, too deep, or repeats a name."""
    try:
        return json.loads(text, object_pairs_hook=_dict_without_duplicates)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"its JSON is malformed ({error})") from None


def read_header(file: BinaryIO, size: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the form and offset of each array by name, and the file's metadata.

    `size` is the file's length in bytes. Raise ValueError if the header is invalid, or if the
    arrays do not fill the rest of the file exactly.
    """
    start = file.read(9)
    if start[:2] == b"PK" and start[8:] != b"{":
        raise ValueError("it is a zip archive, not a safetensors file. Try torch.load or np.load")
    if len(start) < 9:
        raise ValueError(f"it is truncated: {size} bytes are too few for a safetensors file")
    length = int.from_bytes(start[:8], "little")
    if start[8:] not in b"{ \t\r\n" or length < 2:
        raise ValueError("it is not a safetensors file")
    if length > MAX_HEADER:
        raise ValueError(f"its header claims {length} bytes, and the limit is {MAX_HEADER}")
    if 8 + length > size:
        raise ValueError(f"it is truncated: its header needs {8 + length} bytes, and it has {size}")
    header = parse_json(start[8:] + file.read(length - 1))
    if type(header) is not dict:
        raise ValueError("its header is not a JSON object")
    metadata = header.pop(_METADATA, None) or {}
    if type(metadata) is not dict or any(type(text) is not str for text in metadata.values()):
        raise ValueError("its metadata is not a map of strings")
    entries = {name: _parse_entry(name, entry, 8 + length) for name, entry in header.items()}
    end = 8 + length
    for begin, stop in sorted(
        (8 + length + a, 8 + length + b) for a, b in (e["data_offsets"] for e in header.values())
    ):
        if begin != end:
            raise ValueError(f"its arrays overlap or leave a gap at byte {min(begin, end)}")
        end = stop
    if end != size:
        problem = "it is truncated" if end > size else "it has bytes left over"
        raise ValueError(f"{problem}: its header describes {end} bytes, and it has {size}")
    return entries, metadata


def _parse_entry(name: str, entry: Any, data_start: int) -> Entry:
    try:
        code, shape = entry["dtype"], as_sizes(entry["shape"])
        begin, end = entry["data_offsets"]
        form = (DTYPES[code], shape) if code in DTYPES else _packed_form(code, shape)
    except (KeyError, TypeError):
        raise ValueError(f"the entry {name[:60]!r} needs a dtype, shape and data_offsets") from None
    except ValueError as error:
        raise ValueError(f"in the entry {name[:60]!r}, {error}") from None
    if type(begin) is not int or type(end) is not int or end - begin != nbytes_of(form):
        raise ValueError(f"the offsets of {name[:60]!r} do not match its dtype and shape")
    return form, data_start + begin


def _packed_form(code: str, shape: tuple[int, ...]) -> Form:
    """Return the form in which to read values that are narrower than a byte.

    The form has torch's packed dtype if there is one that fits, and is flat bytes otherwise.
    """
    if code not in _BITS:
        raise ValueError(f"the dtype {str(code)[:20]!r} is unknown")
    if code == "F4" and FP4_PAIRS is not None and shape and shape[-1] % 2 == 0:
        return FP4_PAIRS, (*shape[:-1], shape[-1] // 2)
    return torch.uint8, (prod(shape) * _BITS[code] // 8,)
