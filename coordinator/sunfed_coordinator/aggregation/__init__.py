"""The coordinator's arithmetic, in NumPy. `steps.aggregate` is its one job."""
