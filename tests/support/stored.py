"""The batch that the files in fixtures/ hold. They must always open, so never write them again."""

import enum
from collections import OrderedDict
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

from tdict import Const, NestedBatch, Ragged


def version_1():
    return NestedBatch(
        {
            "obs": {
                "pos": torch.tensor([[1.0, 2], [3, 4]]),
                "half": torch.tensor([1, 2]).bfloat16(),
            },
            "wide": (
                torch.tensor([1j, 2], dtype=torch.complex128),
                torch.tensor([1, 2]).to(torch.uint16),
            ),
            "array": np.array([1, 2], ">i4"),
            "text": np.array(["a", "bé"]),
            "day": np.array(["2020-01-01", "NaT"], "M8[D]"),
            "record": np.array([(1, 2.0), (3, 4.0)], [("n", "u1"), ("x", "<f4")]),
            "objects": np.array([None, {"k": 1}]),
            "names": ["a", None],
            "ragged": [torch.zeros(0), np.ones(3)],
            "cells": [(b"\x00", 1j, {1}, np.float32(2)), OrderedDict({1: float("nan")})],
            "agents": NestedBatch(who=[["a"], ["b"]], batch_size=(2, 1)),
            "a.b": {},
            "rate": 8,
            "classes": Const(["cat", torch.Size([3])]),
            "nothing": None,
        },
        batch_size=2,
    )


def version_2():
    lengths = np.array([[2], [0]])
    return NestedBatch(
        {
            "ids": Ragged([[5, 6], []]),
            "points": Ragged.from_lengths(np.ones((2, 3), "f4"), lengths),
            "text": Ragged(["bé", ""]),
            "jagged": Ragged([torch.ones(1, 2), torch.zeros(2, 2)]).to_jagged().transpose(1, 2),
            "tensors": [torch.ones(1, 2).bfloat16(), torch.zeros(0, 2).bfloat16()],
            "ndarrays": [np.array([1], ">i2"), np.array([2, 3], ">i2")],
            "ints": [[300, -1], []],
            "floats": [[0.1], [float("inf")]],
            "held": Const(Ragged([[1.5]])),
        },
        batch_size=2,
    )


class Colour(enum.Enum):
    RED = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


def standard_values():
    twice = datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))  # the clocks go back
    return [
        *(Path("a/é b"), PurePosixPath("/a"), PureWindowsPath("C:/a/b")),
        *(Colour.RED, Access.READ | Access.WRITE, Access(0)),
        *(date(1, 2, 3), datetime(2024, 1, 2, 3, 4, 5, 6), twice, twice.replace(fold=1)),
        *(time(1, 2, tzinfo=timezone(timedelta(hours=5.5))), timedelta(-1, 2, 3)),
        *(Decimal("1.10"), UUID(int=7)),
    ]


def version_2_objects():
    normal = torch.distributions.Normal(torch.zeros(2), torch.ones(2))
    return NestedBatch(policy=normal, values=Const(standard_values()), batch_size=2)
