"""What the node knows of its battery and panel."""
