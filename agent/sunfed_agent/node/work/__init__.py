"""A node's side of each kind of work: the models that it needs, and its plan. `table` lists them."""
