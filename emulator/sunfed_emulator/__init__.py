"""Runs the real state machines in virtual time, on emulated sun, batteries and links."""
