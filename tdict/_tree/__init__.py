"""The node, the walks, row maps and writes. Kinds plug in here, and none is named here."""
