"""The containers: a space, and the packed array of its values."""
