"""Reading the values of a batch, to summarize them or to compare them with another batch's."""
