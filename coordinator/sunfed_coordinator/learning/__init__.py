"""The arithmetic of the coordinator, in NumPy. `steps.advance` is its one job."""
