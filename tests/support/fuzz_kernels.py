"""Calls the C kernels with fitting and with damaged arguments. It needs only NumPy.

python tests/support/fuzz_kernels.py CALLS   builds them with AddressSanitizer and UBSan, and runs.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

SOURCE = Path(__file__).parents[2] / "tdict" / "_arrays" / "_kernels.c"
DTYPES = ["?", "u1", "i2", "f2", "i4", "f4", "i8", "u8", "f8", "c8", "c16"]
EDGES = [0.0, -0.0, 0.1, np.nan, np.inf, 2.0**24, -(2.0**24), 2.0**24 - 1, 1e300]
SCALARS = [True, 3, 2**24, -(2**63), 2**63, 2**70, *EDGES, np.float32(2), np.int64(5), np.bool_(1)]
STRANGERS = [None, "a", b"12345678", [1], np.timedelta64(1, "s"), np.zeros(2, "M8[s]"), object()]


def pick(random, items):
    return items[random.integers(len(items))]


def array(random, shape, dtype):
    """Return an array of random bits, in an allocation of exactly its size."""
    result = np.empty(shape, dtype)
    bits = random.integers(2 if dtype == "?" else 256, size=result.nbytes, dtype=np.uint8)
    result.reshape(-1).view(np.uint8)[:] = bits
    return result


def some_shape(random):
    return tuple(random.integers(0, 4, random.integers(3)).tolist())


def strided(random, values):
    """Return `values`, perhaps laid out with gaps or backwards."""
    step = pick(random, [1, 1, 2, -1])
    return values.repeat(abs(step), -1)[..., ::step] if values.ndim and step != 1 else values


def pack_step(random):
    places, step = {}, {}
    for key in "abcd"[: random.integers(5)]:
        shape, dtype = some_shape(random), pick(random, ["f4", pick(random, DTYPES)])
        places[key] = pick(random, [None, *[strided(random, np.zeros(shape, dtype)).data] * 5])
        with np.errstate(all="ignore"):
            wide = random.choice(EDGES[: random.integers(1, len(EDGES))], shape)
            choices = [array(random, shape, dtype), wide, wide.astype("i8"), wide.astype(">f8")]
        choices += [array(random, some_shape(random), pick(random, DTYPES)), np.ma.array(wide)]
        choices = [strided(random, np.asanyarray(choice)) for choice in choices]
        step[key] = pick(random, [*choices, pick(random, SCALARS), pick(random, STRANGERS)])
    return [places, step]


def gather_records(random):
    size, count = pick(random, [1, 9, 40, 300]), pick(random, [0, 3, 64, 150])
    starts = random.integers(size, size=random.integers(4)).tolist()
    fields = [np.zeros((count, random.integers(1, size - start + 1)), "u1") for start in starts]
    slots = strided(random, random.integers(7, size=count))
    return [array(random, (7, size), "u1"), slots, starts, fields]


def set_weights(random):
    leaves, count = 1 << int(random.integers(8)), pick(random, [0, 1, 5, 300])
    slots = random.integers(leaves, size=count)
    return [random.random(2 * leaves), slots, strided(random, random.random(count) * 1e9)]


def find_slots(random):
    leaves, count = 1 << int(random.integers(8)), pick(random, [0, 1, 5, 300])
    tree = random.random(2 * leaves) * random.integers(2, size=2 * leaves)
    return [tree, random.random(count) * 2, np.zeros(count, "i8")]


def _rows(random):
    size, count = pick(random, [0, 1, 9, 700]), pick(random, [0, 1, 5, 30])
    source = array(random, (size, *some_shape(random)), pick(random, DTYPES))
    edges = np.sort(random.integers(size + 1, size=count + 1))
    starts, stops = np.sort(random.integers(size + 1, size=(count, 2))).T
    return source, *pick(random, [(starts, stops), (edges[:-1], edges[1:])])


def measure_rows(random):
    source, starts, stops = _rows(random)
    return [starts, stops, len(source), np.zeros(len(starts) + 1, "i8")]


def pack_rows(random):
    source, starts, stops = _rows(random)
    return [
        source,
        starts,
        stops,
        np.zeros(((stops - starts).sum(), *source.shape[1:]), source.dtype),
    ]


def pad_rows(random):
    source, starts, stops = _rows(random)
    width = (stops - starts).max(initial=0) + random.integers(3)
    fill = np.array(pick(random, [0, 1, -1])).astype(source.dtype)
    out = np.zeros((len(starts), width, *source.shape[1:]), source.dtype)
    return [source, starts, stops, fill, pick(random, [False, True]), out]


# Each returns fitting arguments for the kernel of its name.
CALLS = [pack_step, gather_records, set_weights, find_slots, measure_rows, pack_rows, pad_rows]


def damaged(random, value):
    """Return `value` with another size, type or number somewhere."""
    if isinstance(value, (list, dict)) and value and random.random() < 0.8:
        key = pick(random, list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = damaged(random, value[key])
        return value
    wild = pick(random, [-1, 7, 8, 700, 701, 2**31, 2**62, 2**63 - 1, -(2**63)])
    other = array(random, some_shape(random), pick(random, DTYPES))
    choices = [wild, other, other.data, pick(random, STRANGERS), [], {}]
    if isinstance(value, np.ndarray) and value.size and value.ndim and value.dtype.kind != "M":
        changed = value.copy()
        changed.flat[random.integers(value.size)] = np.array(wild).astype(value.dtype)
        unaligned = np.frombuffer(bytearray(b"0" + value.tobytes()), value.dtype, offset=1)
        choices += [changed] * 6 + [value[1:].copy(), value.repeat(2, 0), value[::-1], unaligned]
    return pick(random, choices)


def fuzz(kernels, count):
    random, refused = np.random.default_rng(count), 0
    kernels.set_number_types(frozenset([np.ndarray, np.float32, np.int64, np.bool_]))
    for _ in range(count):
        make = pick(random, CALLS)
        kernel, arguments = getattr(kernels, make.__name__), make(random)
        kernel(*arguments)
        refused += 1
        with np.errstate(all="ignore"):
            arguments = damaged(random, arguments)
        with suppress(
            ValueError, TypeError, KeyError, BufferError, OverflowError, NotImplementedError
        ):
            kernel(*(arguments if isinstance(arguments, list) else []))
            refused -= 1
    print(f"{count} calls fitted, and {refused} damaged ones were refused")


def build_sanitized(folder):
    """Build the extension in `folder`. Return its path, and the environment that it needs."""
    flags = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fPIC"]
    include, path = sysconfig.get_paths()["include"], Path(folder, "_kernels.so")
    subprocess.run(["gcc", *flags, "-shared", f"-I{include}", SOURCE, "-o", path], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return path, {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}


if __name__ == "__main__":
    if len(sys.argv) == 3:  # the second process, which has the sanitizers loaded
        spec = importlib.util.spec_from_file_location("_kernels", sys.argv[2])
        fuzz(importlib.util.module_from_spec(spec), int(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            library, variables = build_sanitized(scratch)
            command = [sys.executable, __file__, sys.argv[1], library]
            sys.exit(subprocess.run(command, env=os.environ | variables).returncode)
