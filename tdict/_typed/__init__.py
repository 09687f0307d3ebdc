"""Annotated subclasses: their fields, and the checks those declare."""
