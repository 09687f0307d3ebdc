"""Trace a NaN to its row, and check the fix on that row."""

import numpy as np
import torch

from tdict import NestedBatch, Ragged


def readings() -> NestedBatch:
    """Four files' readings. A broken sensor has reported a depth of -1."""
    return NestedBatch(
        sensor={"depth": torch.tensor([[1.0, 2.0], [4.0, 1.0], [-1.0, 2.0], [3.0, 5.0]])},
        target=np.array([0.5, 1.0, 0.0, 2.0], np.float32),
        events=Ragged([[5, 6, 7], [8], [], [9, 2]]),
        file=["a.csv", "b.csv", "c.csv", "d.csv"],
        site="north",
    )


def preprocess(batch: NestedBatch) -> NestedBatch:
    return batch | {"feature": batch["sensor", "depth"].log()}


def fixed_preprocess(batch: NestedBatch) -> NestedBatch:
    return batch | {"feature": batch["sensor", "depth"].clamp(min=1e-3).log()}


def check(result: NestedBatch) -> None:
    expected = {"feature": torch.tensor([[-6.908, 0.693]]), "file": ["c.csv"]}
    result.select(*expected).assert_close(expected, atol=1e-3)


def main() -> None:
    batch = readings()
    result = preprocess(batch)
    print(result, result.summarize(), sep="\n\n")

    bad = batch[~result["feature"].isfinite().all(dim=1)]
    print(f"\nthe NaN comes from {bad['file']}, with depths {bad['sensor', 'depth'].tolist()}")
    try:
        check(preprocess(bad))
    except AssertionError as error:
        print(error)
    check(fixed_preprocess(bad))
    print("the fix passes")


if __name__ == "__main__":
    main()
