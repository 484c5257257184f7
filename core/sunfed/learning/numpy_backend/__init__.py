"""Training that is too small to be worth starting torch."""
