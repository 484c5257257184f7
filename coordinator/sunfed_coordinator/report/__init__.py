"""Status, tables, metrics and a page, made from a store that they only read."""
