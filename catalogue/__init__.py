"""An example of every model and scheme, and the pages and pictures that are made from them."""
