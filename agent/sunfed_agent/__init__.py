"""The agent on each board: power, control and the node's state machine."""
