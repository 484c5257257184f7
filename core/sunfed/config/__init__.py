"""Settings that both ends share, and the code that reads them."""
