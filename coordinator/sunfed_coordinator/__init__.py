"""The coordinator: selection, aggregation, rounds and reports."""
