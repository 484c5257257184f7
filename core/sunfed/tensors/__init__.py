"""Arrays as they are stored and sent."""
