"""A worker's side of learning. Only `torch_backend` needs torch."""
