"""The battery's state of charge, and its bounds."""
