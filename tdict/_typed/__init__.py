"""Typed batches: subclasses of `NestedBatch` whose annotations declare checked fields.

`declare` sets up the class. Its `schema` turns each annotation into one of the `rules`, and applies
those on construction and assignment.
"""
