"""One file for each operation. Each reads as its recipe: check, local state, exchange, merge."""
