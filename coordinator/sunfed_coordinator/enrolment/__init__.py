"""Who belongs to a fleet: its certificate authority, its roll of nodes, and the broker that enforces both."""
