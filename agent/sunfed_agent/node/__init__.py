"""The node's state machine."""
