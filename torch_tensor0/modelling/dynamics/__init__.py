"""Steps and formulas that several models share."""
