"""Only a name that stored pickles refer to."""
