"""The rules by which torch runs, batches and differentiates our operators, and their keys."""
