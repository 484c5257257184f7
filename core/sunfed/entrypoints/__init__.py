"""The child processes that `python -m` starts."""
