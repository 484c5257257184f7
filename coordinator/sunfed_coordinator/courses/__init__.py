"""Training schedules: which work comes next, and of whom it is asked. `table` lists them."""
