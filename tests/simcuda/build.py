"""Compiles device.cpp against the installed torch, without importing it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent


class CannotBuildError(Exception):
    pass


def build():
    """The library's path. It is compiled once for each torch and each version of the source."""
    if sys.platform != "linux" or shutil.which("g++") is None:
        raise CannotBuildError("the simulated GPU needs Linux and g++")
    if (TORCH / "lib" / "libtorch_cuda.so").exists():
        raise CannotBuildError("the simulated GPU needs a CPU build of torch")
    identity = f"{TORCH} {importlib.metadata.version('torch')}".encode() + SOURCE.read_bytes()
    library = SOURCE.parent / "__pycache__" / f"{hashlib.sha256(identity).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            _compile(Path(folder, library.name))
            os.replace(Path(folder, library.name), library)
    return library


def _compile(output):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH}/include", SOURCE]
    command += ["-o", output, f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise CannotBuildError(f"the simulated GPU does not compile: {result.stderr[:1000]}")
