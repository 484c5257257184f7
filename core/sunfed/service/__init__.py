"""The running process around a state machine."""
