"""What a tracker's adapter is, how one is found, and the built-in ones."""
