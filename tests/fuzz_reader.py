"""Fuzzes NestedBatch.load with atheris: python -m tests.fuzz_reader [seconds]"""

import json
import sys
import tempfile
from pathlib import Path

SEED = (Path(__file__).parent / "fixtures" / "v1.safetensors").read_bytes()


def with_header(header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def open_or_refuse(content, path):
    """The file gives a batch that can be used, or a ValueError. Anything else raises."""
    from tdict import NestedBatch

    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        batch = NestedBatch.load(path, mmap=len(content) % 2 == 0)
    except ValueError as error:
        assert "cannot load" in str(error)
    else:
        assert batch.clone().keys() == batch.keys()
        assert repr(batch)


def main():
    import atheris
    import torch  # noqa: F401 (loaded first, so that it is not instrumented)

    with atheris.instrument_imports(include=["tdict"]):
        import tdict  # noqa: F401

    length = int.from_bytes(SEED[:8], "little")
    header, data = json.loads(SEED[8 : 8 + length]), SEED[8 + length :]

    def try_one(content):
        # Most changes to a whole file stop at the lengths, so it is also tried as an outline.
        open_or_refuse(content, folder / "file")
        metadata = header["__metadata__"] | {"tdict.outline": content.decode(errors="replace")}
        open_or_refuse(with_header(header | {"__metadata__": metadata}, data), folder / "file")

    folder = Path(tempfile.mkdtemp())
    (folder / "corpus").mkdir()
    (folder / "corpus" / "file").write_bytes(SEED)
    (folder / "corpus" / "outline").write_text(header["__metadata__"]["tdict.outline"])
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
