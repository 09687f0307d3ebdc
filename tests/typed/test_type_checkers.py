import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CASES = sorted((ROOT / "tests" / "typing_cases").glob("*.py"))


def run(*args):
    command = [sys.executable, "-m", *args, *map(str, CASES)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout


def mypy():
    output = run("mypy", "--strict", "--follow-imports=silent")
    return [
        (Path(file).name, int(line), text)
        for file, line, text in re.findall(r"(.*):(\d+): error: (.*)", output)
    ]


def pyright():
    output = run("pyright", "--outputjson", "--pythonpath", sys.executable)
    found = json.loads(output[output.index("{") :])["generalDiagnostics"]
    return [(Path(d["file"]).name, d["range"]["start"]["line"] + 1, d["message"]) for d in found]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_exactly_the_wrong_lines_are_flagged(checker):
    expected = {
        (case.name, number)
        for case in CASES
        for number, line in enumerate(case.read_text().splitlines(), 1)
        if line.endswith("# wrong")
    }
    errors = checker()
    assert {error[:2] for error in errors} == expected, [e for e in errors if e[:2] not in expected]
