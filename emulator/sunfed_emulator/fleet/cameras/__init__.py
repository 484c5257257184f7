"""Emulated camera stations, and the person who labels what they send."""
