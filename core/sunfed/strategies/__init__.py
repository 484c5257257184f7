"""How updates are made, compressed and combined. Nodes and the coordinator find theirs in `table`."""
