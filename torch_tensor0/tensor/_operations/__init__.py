"""The functions of maps: contractions, factorisations, comparisons and gradients."""
