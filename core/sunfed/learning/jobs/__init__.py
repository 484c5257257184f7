"""One module for each job that a worker runs."""
