"""The coordinator's state machine."""
