"""What builds the manual as a site. It is not installed."""
