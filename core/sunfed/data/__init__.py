"""Datasets and their splits. Nothing here imports torch."""
