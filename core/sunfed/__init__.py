"""What both ends share: settings, the protocol, storage, the service loop, and the learning that a worker does."""
