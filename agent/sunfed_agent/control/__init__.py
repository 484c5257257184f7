"""Pure decisions: how much a node may spend, when, and on what."""
