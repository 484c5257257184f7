"""What the two ends say and log. Nothing here does I/O."""
