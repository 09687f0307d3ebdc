"""Typed batches: subclasses of `NestedBatch` whose annotations declare checked fields.

`declare` sets up the class. `hints` turns each annotation into one of the `rules`. The class's
`schema` applies those rules on construction and assignment.
"""
