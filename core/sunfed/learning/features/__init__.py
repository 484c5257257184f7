"""A frozen backbone's features: computing and caching them."""
