"""What torch needs to know to treat a batch as one of its own containers."""
