"""The batch that most jobs use: 256 rows, and 12 small leaves in and beside 4 nested dicts."""

import torch

ROWS = 256


def nested(rows=ROWS):
    def state():
        return {"pos": torch.randn(rows, 8), "vel": torch.randn(rows, 8), "id": torch.arange(rows)}

    return {
        "obs": state(),
        "next": state(),
        "policy": {"action": torch.arange(rows), "logits": torch.randn(rows, 4)},
        "info": {"step": torch.arange(rows), "cost": torch.randn(rows)},
        "reward": torch.randn(rows),
        "done": torch.zeros(rows, dtype=torch.bool),
    }


def mapped(function, tree):
    return {k: mapped(function, v) if type(v) is dict else function(v) for k, v in tree.items()}


def flat(tree, prefix=""):
    leaves = {}
    for key, value in tree.items():
        leaves |= flat(value, f"{prefix}{key}.") if type(value) is dict else {prefix + key: value}
    return leaves


def wide(leaves, rows=ROWS):
    """Ten leaves to a nested dict."""
    tree = {}
    for i in range(leaves):
        tree.setdefault(f"group{i // 10}", {})[f"leaf{i}"] = torch.randn(rows, 4)
    return tree
