"""Programs that compute the derivatives of other programs."""
