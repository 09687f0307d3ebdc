"""Padding: its options, the code that fills padded arrays, and the operations that use them."""
