"""A model from queries of the library's own choosing."""
