"""From Python to programs: a model's declaration, and a user's functions."""
