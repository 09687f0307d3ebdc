"""Writing a safetensors header, and reading one that may be damaged or hostile."""

import json
from math import prod
from typing import Any, BinaryIO, Final

import torch

from .._arrays.dtypes import DType
from .._arrays.packing import Form, nbytes_of
from .manifest import TORCH_BY_NAME

# The safetensors package has the same limit.
MAX_HEADER: Final = 100_000_000
MAX_DIMS: Final = 32
_METADATA: Final = "__metadata__"
_ALIGNMENT: Final = 64
_LENGTH_BYTES: Final = 8  # a file starts with the length of its JSON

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


def encode_header(forms: dict[str, Form], metadata: dict[str, str]) -> bytes:
    """Return all the bytes before a file's arrays: the header's length, and its padded JSON.

    `forms` has the arrays by name, in the order that they follow the header.
    """
    header: dict[str, object] = {_METADATA: metadata}
    end = 0
    for name, (dtype, shape) in forms.items():
        begin, end = end, end + nbytes_of((dtype, shape))
        code = CODES.get(dtype)
        if dtype is FP4_PAIRS:  # the format counts single values
            code, shape = "F4", (*shape[:-1], 2 * shape[-1])
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [begin, end]}
    text = to_json(header).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT)
    if len(text) > MAX_HEADER:
        raise ValueError(
            f"the file's header would take {len(text)} bytes, and the limit is {MAX_HEADER}. Pad "
            "ragged arrays into one, or save the batch in several parts"
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def to_json(value: object) -> str:
    """Return plain data as compact JSON, which has no newline."""
    return json.dumps(value, separators=(",", ":"))


def as_sizes(sizes: object) -> tuple[int, ...]:
    """Return a list from a file as a shape. Raise ValueError if no array could have that shape."""
    if type(sizes) is not list or len(sizes) > MAX_DIMS:
        raise ValueError(f"a shape must be a list of at most {MAX_DIMS} sizes")
    reach = 1
    for size in sizes:
        if type(size) is not int or size < 0 or (reach := reach * (size or 1)) >= 2**56:
            raise ValueError(f"the shape {str(sizes)[:60]} is impossible")
    return tuple(sizes)


def _dict_without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name appears twice")
    return entries


_PARSER: Final = json.JSONDecoder(object_pairs_hook=_dict_without_duplicates)


def parse_json(text: str | bytes) -> Any:
    """Parse untrusted JSON. Raise ValueError if it is malformed, too deep, or repeats a name."""
    try:
        return _PARSER.decode(text if isinstance(text, str) else text.decode())
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"its JSON is malformed ({error})") from None


def read_header(file: BinaryIO, size: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the form and offset of each array by name, and the file's metadata.

    `size` is the file's length in bytes. Raise ValueError if the header is invalid, or if the
    arrays do not fill the rest of the file exactly.
    """
    prefix, opening = file.read(_LENGTH_BYTES), file.read(1)
    length = int.from_bytes(prefix, "little")
    data_start = _LENGTH_BYTES + length
    if prefix.startswith(b"PK") and opening != b"{":
        raise ValueError("it is a zip archive, not a safetensors file. Try torch.load or np.load")
    if opening and (opening not in b"{ \t\r\n" or length < len("{}")):
        raise ValueError("it is not a safetensors file")
    if opening and length > MAX_HEADER:
        raise ValueError(f"its header claims {length} bytes, and the limit is {MAX_HEADER}")
    if not opening or data_start > size:
        raise ValueError(f"it is truncated: it ends inside its header, after {size} bytes")
    header = parse_json(opening + file.read(length - 1))
    if type(header) is not dict:
        raise ValueError("its header is not a JSON object")
    metadata = header.pop(_METADATA, None) or {}
    if type(metadata) is not dict or any(type(text) is not str for text in metadata.values()):
        raise ValueError("its metadata is not a map of strings")
    entries = {name: _parse_entry(name, entry, data_start) for name, entry in header.items()}
    end = data_start
    for begin, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if data_start + begin != end:
            raise ValueError(f"its arrays overlap or leave a gap at byte {end}")
        end = data_start + stop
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
