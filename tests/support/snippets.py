"""Runs the interactive examples in the pages and the docstrings."""

import doctest
import sys
import types
from typing import Annotated

import numpy as np
import torch

import tdict
import tdict.data

# The names that an example may use without importing them.
IN_PAGES = {"np": np, "torch": torch, **{name: getattr(tdict, name) for name in tdict.__all__}}
IN_DOCSTRINGS = {
    **IN_PAGES,
    "Annotated": Annotated,
    "Tensor": torch.Tensor,
    **{name: getattr(tdict.data, name) for name in tdict.data.__all__},
}


def new_module(monkeypatch, names):
    """Return the globals of a new module, in which pickle can find the classes of an example."""
    module = types.ModuleType("snippet")
    monkeypatch.setitem(sys.modules, "snippet", module)
    vars(module).update(names)
    return vars(module)


def run_session(text, names, title):
    """Run the `>>>` lines of `text` with `names` as their globals, and check what they print."""
    session = doctest.DocTestParser().get_doctest(text, {}, title, None, 0)
    session.globs = names
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert runner.run(session, clear_globs=False).failed == 0
