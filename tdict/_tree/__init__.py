"""Nodes, walks, row maps, writes and sharing. Kinds plug in here, and none is named here."""
