"""A module path that stored pickles refer to. The code is in `_ops/rows.py`."""
