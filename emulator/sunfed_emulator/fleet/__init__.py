"""The real state machines, run in virtual time."""
