"""The node, the kinds of value, and what each kind does. Every other package builds on it."""
