"""Tables and a page, made from the history in a store."""
