"""A job's life, from admission to settling."""
