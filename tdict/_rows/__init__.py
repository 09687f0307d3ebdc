"""Operations that pick, move, write or add rows."""
