"""The coordinator's side of each kind of work: who does it, on which models, and what is kept of it."""
