"""Operations on keys, and on each entry as a whole."""
