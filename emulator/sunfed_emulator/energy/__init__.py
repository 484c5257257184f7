"""Runs with energy alone, and sizing a site."""
