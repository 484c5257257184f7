"""What keeps samples from being read out of uploads: masking for every node, and noise for those with a budget."""
