"""The snippets in the manual run, and its links lead somewhere."""

import pkgutil
import re
from pathlib import Path

import pytest
import torch

from ..support.snippets import IN_PAGES, new_module, run_session

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


WITH_SNIPPETS = [page for page in PAGES if blocks(page, "(?:pycon|python)")]


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=name_of)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_snippets(page, tmp_path, monkeypatch):
    if page.name == "pytorch.md" and torch.__version__ < "2.13":
        pytest.skip("older torch cannot export a batch")
    monkeypatch.chdir(tmp_path)
    names = new_module(monkeypatch, {})
    for code in blocks(page, "python"):
        exec(code, names)
    session = "\n".join(blocks(page, "pycon"))
    run_session(session, {**IN_PAGES, "__name__": "snippet"}, name_of(page))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if not anchor:
            continue
        if documented := re.search(r"(?m)^::: (\S+)", prose(path)):  # a page of the reference
            assert hasattr(pkgutil.resolve_name(documented[1]), anchor), target
        else:
            titles = re.findall(r"(?m)^#+ (.*)", prose(path))
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, target
