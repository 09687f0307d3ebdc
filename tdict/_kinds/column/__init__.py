"""List columns, which hold one Python object for each row, and the objects of a sample."""
