import doctest
import re
import sys
import types
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
import torch

import tdict.data
from tdict import Const, NestedBatch, Pad, Ragged, Spec

from . import api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
IMPORTED = {
    "np": np,
    "torch": torch,
    "Const": Const,
    "NestedBatch": NestedBatch,
    "Pad": Pad,
    "Ragged": Ragged,
    "Spec": Spec,
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def run_session(text, names):
    session = doctest.DocTestParser().get_doctest(text, names, "session", None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.DocTestRunner(optionflags=flags).run(session).failed == 0


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "(?:pycon|python)")], ids=lambda page: page.name
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_snippets(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md" and torch.__version__ < "2.13":
        pytest.skip("older torch cannot export a batch")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("snippet")
    monkeypatch.setitem(sys.modules, "snippet", module)
    for code in blocks(page, "python"):
        exec(code, vars(module))
    run_session("\n".join(blocks(page, "pycon")), {**IMPORTED, "__name__": "snippet"})


def test_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    owners = [
        Const,
        Pad,
        Ragged,
        Spec,
        *(getattr(tdict.data, name) for name in tdict.data.__all__),
        NestedBatch,
        *(getattr(NestedBatch, name, None) for name in vars(NestedBatch)),
    ]
    texts = {text for owner in owners if ">>>" in (text := getattr(owner, "__doc__", None) or "")}
    assert len(texts) >= 8
    extra = {"Annotated": Annotated, "Tensor": torch.Tensor, **vars(tdict.data)}
    for text in texts:
        run_session(text, {**IMPORTED, **extra})


def test_the_api_reference_is_current_and_complete():
    text = api_reference.PAGE.read_text("utf-8")
    assert text == api_reference.render(), "run: python -m tests.api_reference"
    public = [name for name in dir(NestedBatch) if not name.startswith("_")]
    assert not [name for name in public if not re.search(rf"[.`]{name}[(`]", text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)]+)\)", page.read_text("utf-8")):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
