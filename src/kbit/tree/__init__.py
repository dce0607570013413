"""A tree of modules: name patterns, finding and replacing layers, ties, and running it."""
