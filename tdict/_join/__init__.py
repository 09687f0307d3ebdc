"""Operations that make one batch from many."""
