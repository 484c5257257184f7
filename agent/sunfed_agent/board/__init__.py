"""Setting a board up, and checking it."""
