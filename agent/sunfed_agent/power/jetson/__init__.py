"""The board's own power meter."""
