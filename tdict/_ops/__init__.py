"""The operations on one batch: rows, shapes, keys, apply, devices and growth."""
