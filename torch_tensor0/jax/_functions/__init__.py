"""Users' functions in ``jax.numpy``, as functions of torch tensors that the one tracer can record."""
