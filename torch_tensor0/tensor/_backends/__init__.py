"""What runs a plan or factorises a block: the interface to an array library, and torch's side of it."""
