"""Working with other libraries: torch's functions and pytrees, tables, and other batch types."""
