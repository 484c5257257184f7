"""Child processes: starting them, and the messages that cross their pipes."""
