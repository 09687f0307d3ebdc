"""Print the summary of a file, or of a folder of shards."""

import argparse
import os
import sys
from importlib.metadata import distributions

from ._arrays.kernels import IS_COMPILED
from ._batch import NestedBatch
from ._inspect.reading import printable
from .data._shards.dataset import ShardedDataset

_OPTIONS = {"read_all=True": "--read-all", "partial=True": "--partial"}


def _in_options(text: str) -> str:
    """Return a message with this command's options in place of Python's keywords."""
    for keyword, option in _OPTIONS.items():
        text = text.replace(f"ass {keyword}", f"ass {option}")
    return text


def main() -> None:
    """Run the command. A path that cannot be read ends it with a message, and the status 1."""
    parser = argparse.ArgumentParser(prog="python -m tdict", description=__doc__)
    parser.add_argument("path", help="a safetensors file, or a folder of shards")
    parser.add_argument("--rows", type=int, default=3, help="how many of the first rows to show")
    parser.add_argument("--read-all", action="store_true", help="read every row, not a sample")
    parser.add_argument("--partial", action="store_true", help="read an unfinished folder")
    version = next((found.version for found in distributions(name="tdict")), "from a checkout")
    extension = f"{'with' if IS_COMPILED else 'without'} the C extension"
    parser.add_argument("--version", action="version", version=f"tdict {version}, {extension}")
    options, unknown = parser.parse_known_args()
    if unknown:
        parser.error(printable(f"expected one path, but also got {' '.join(unknown)}"))
    try:
        if os.path.isdir(options.path):
            data: NestedBatch | ShardedDataset = ShardedDataset(
                options.path, partial=options.partial
            )
        else:
            data = NestedBatch.load(options.path, mmap=True)
        report = str(data.summarize(options.rows, read_all=options.read_all))
    except (OSError, ValueError, ImportError) as error:
        sys.exit(printable(f"tdict: {_in_options(str(error))}"))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(_in_options(report))


if __name__ == "__main__":
    main()
