"""A run folder to and from a bucket."""
