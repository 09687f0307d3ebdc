"""Without a GPU, this runs the tests marked `cuda` on a simulated one, in another process."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .simcuda.build import CannotBuildError, build

TESTS = Path(__file__).parent
FILES = [file for file in TESTS.glob("*/test_*.py") if "mark.cuda" in file.read_text("utf-8")]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CUDA tests ran on the GPU")
def test_the_cuda_tests_pass_on_a_simulated_gpu():
    try:
        build()
    except CannotBuildError as error:
        (pytest.fail if os.environ.get("TDICT_REQUIRE_CUDA") else pytest.skip)(str(error))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.simcuda.plugin", "-m", "cuda"]
    command += sorted(map(str, FILES))
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-10_000:] + result.stderr[-2000:]
    summary = result.stdout.splitlines()[-1]
    assert re.match(r"\d{4,} passed", summary) and "skipped" not in summary, summary
