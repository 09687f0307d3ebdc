import json
import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tdict import NestedBatch

from ..support.fuzz_reader import SEEDS, open_or_refuse, split, with_header

SEED = SEEDS[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "damaged"


def ours(tree, arrays=(), version="1", data=b"", **entries):
    outline = tree if isinstance(tree, str) else json.dumps({"tree": tree, "arrays": list(arrays)})
    return with_header(
        {"__metadata__": {"tdict.version": version, "tdict.outline": outline}, **entries}, data
    )


def level(**entries):
    return ["batch", None, [], entries]


def entry(shape=(1,), offsets=(0, 1), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def nested(depth):
    return level(x=nested(depth - 1)) if depth else level()


DAMAGED = {
    "empty": (b"", "truncated"),
    "text": (b"hello, this is some text", "not a safetensors file"),
    "zip": (b"PK\x03\x04" + bytes(40), "zip archive.*torch.load"),
    "cut header": (SEED[:100], "truncated"),
    "cut data": (SEED[:-1], "truncated"),
    "extra data": (SEED + b"x", "left over"),
    "huge header": ((2**60).to_bytes(8, "little") + b"{}", "limit is 100000000"),
    "bad JSON": (with_header("{nope"), "JSON is malformed"),
    "deep JSON": (with_header('{"a":' + "[" * 100_000), "nested too deeply"),
    "same name twice": (with_header('{"a":1,"a":2}'), "twice"),
    "unknown dtype": (with_header({"a": entry(dtype="X")}, b"x"), "'a'.*dtype 'X' is unknown"),
    "huge shape": (with_header({"a": entry([2**40], [0, 2**40])}), "truncated"),
    "overflowing shape": (with_header({"a": entry([2**62, 2**62, 0], [0, 0])}), "impossible"),
    "wrong offsets": (with_header({"a": entry([2])}, b"x"), "do not match"),
    "overlap": (with_header({"a": entry(), "b": entry()}, b"x"), "overlap"),
    "newer version": (ours(level(), version="4"), "version 4.*Upgrade"),
    "no outline": (ours("{}"), "outline is malformed"),
    "deep outline": (ours(nested(150)), "100 levels"),
    "pickle": (ours(level(x=["pickled", "cos\nsystem"])), "not a known kind"),
    "object dtype": (
        ours(
            level(x=["array", 0]), [["a", "numpy", "|O8", [1]]], data=bytes(8), a=entry([8], [0, 8])
        ),
        "dtype",
    ),
    "array used twice": (
        ours(level(x=["array", 0], y=["array", 0]), [["a", "torch"]], data=b"x", a=entry()),
        "twice",
    ),
    "array left out": (ours(level(), data=b"x", a=entry()), "leaves out"),
    "misaligned rows": (
        ours(["batch", None, [2], {"x": ["column", ["list", [1]]]}]),
        "'x'.*list of 2",
    ),
    "code for a name": (
        ours(level(x=["struct", ["namedtuple", "T"], [], {"a=print()": 1}])),
        "plain name",
    ),
    "colliding keys": (ours(level(x=["set", [2**61 - 1, 2**122 - 1]])), "small number"),
}


@pytest.mark.parametrize(("content", "text"), DAMAGED.values(), ids=DAMAGED)
@pytest.mark.parametrize("mmap", [False, True])
def test_the_error_names_the_file_and_the_cause(content, text, mmap, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot load .*damaged.*{text}"):
        NestedBatch.load(path, mmap=mmap)


def test_a_class_that_a_file_names_is_not_imported(path):
    path.write_bytes(
        ours(["batch", "this.Batch", [], {"x": ["struct", ["dataclass", "this"], [], {"a": 1}]}])
    )
    assert NestedBatch.load(path)["x"].a == 1
    assert "this" not in sys.modules


def test_unaligned_foreign_arrays_open(path):
    path.write_bytes(
        with_header({"a": entry(), "b": entry([1], [1, 5], "I32")}, b"\x01\x02\x00\x00\x00")
    )
    with pytest.warns(UserWarning, match="not aligned"):
        batch = NestedBatch.load(path, mmap=True)
    assert batch == {
        "a": torch.tensor([1], dtype=torch.uint8),
        "b": torch.tensor([2], dtype=torch.int32),
    }
    assert batch["b"].data_ptr() % 4 == 0


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_a_pipe_does_not_hang(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        NestedBatch.load(path)


@pytest.mark.parametrize("seed", SEEDS, ids=["v1", "v2", "v2 objects", "v3", "v3 saved"])
@settings(max_examples=300)
@given(
    edits=st.lists(
        st.tuples(st.integers(0, max(map(len, SEEDS))), st.binary(max_size=2)),
        min_size=1,
        max_size=3,
    )
)
def test_damaged_bytes_open_or_are_refused(seed, edits, path):
    content = bytearray(seed)
    for position, replacement in edits:
        content[position : position + max(len(replacement), 1)] = replacement
    open_or_refuse(bytes(content), path)


def places_in(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("seed", SEEDS, ids=["v1", "v2", "v2 objects", "v3", "v3 saved"])
@settings(max_examples=500)
@given(data=st.data())
def test_damaged_outlines_open_or_are_refused(seed, data, path):
    header, arrays = split(seed)
    outline = json.loads(header["__metadata__"]["tdict.outline"])
    places = list(places_in(outline))
    holder, key = data.draw(st.sampled_from(places))
    parts = [json.dumps(other[name]) for other, name in places]
    holder[key] = data.draw(
        st.sampled_from(parts).map(json.loads) | st.integers() | st.floats() | st.text()
    )
    header["__metadata__"]["tdict.outline"] = json.dumps(outline)
    open_or_refuse(with_header(header, arrays), path)
