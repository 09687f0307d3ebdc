"""Operations that make one batch from many: `stack`, `cat`, `collate` and those built on them.

Start with `joiner`, which has the walk that they share. `stacking` and `collate` have the
subclasses that join leaves in their own ways.
"""
