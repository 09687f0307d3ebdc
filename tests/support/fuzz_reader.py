"""Fuzzes the readers with atheris: python -m tests.support.fuzz_reader [seconds]"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

SEEDS = [
    path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("fixtures/v*.safetensors"))
]


def with_header(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def open_or_refuse(content, path):
    """The file gives a batch that can be used, or a ValueError. Anything else raises."""
    from tdict import NestedBatch

    is_mapped = sum(content) % 2 == 0
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "these arrays are not aligned")
            batch = NestedBatch.load(path, mmap=is_mapped)
    except ValueError as error:
        assert "cannot load" in str(error)
    else:
        assert repr(batch)
        try:
            assert batch.clone().keys() == batch.keys()
        except ValueError as error:  # a mapped file's offsets are checked as they are read
            assert "damaged" in str(error) and is_mapped
    _read_as_shard(path)


def _read_as_shard(path):
    from tdict.data import ShardedDataset

    try:
        data = ShardedDataset(path)
        count = min(len(data), 100)
        # Listing the keys may call a registered class, which has its own errors for odd members.
        assert repr(data[:count]) and data[list(range(count))[::-1]].batch_size[0] == count
    except ValueError as error:
        assert "cannot load" in str(error) or "damaged" in str(error)


def split(content):
    length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + length]), content[8 + length :]


def main():
    import atheris
    import torch  # noqa: F401 (loaded first, so that it is not instrumented)

    with atheris.instrument_imports(include=["tdict"]):
        import tdict  # noqa: F401

    files = list(map(split, SEEDS))

    def try_one(content):
        # Most changes to a whole file stop at the lengths, so it is also tried as an outline.
        open_or_refuse(content, folder / "file")
        for header, data in files:
            metadata = header["__metadata__"] | {"tdict.outline": content.decode(errors="replace")}
            open_or_refuse(with_header(header | {"__metadata__": metadata}, data), folder / "file")

    folder = Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    for i, (header, _) in enumerate(files):
        (folder / "corpus" / f"file{i}").write_bytes(SEEDS[i])
        (folder / "corpus" / f"outline{i}").write_text(header["__metadata__"]["tdict.outline"])
    seconds = sys.argv[1] if len(sys.argv) > 1 else 60
    caps = [
        f"-max_total_time={seconds}",
        "-timeout=5",
        "-rss_limit_mb=1500",
        "-malloc_limit_mb=256",
    ]
    atheris.Setup(
        [sys.argv[0], str(folder / "corpus"), f"-artifact_prefix={folder}/", *caps], try_one
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
