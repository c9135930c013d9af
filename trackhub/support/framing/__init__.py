"""How trackers lay out records in their files. Backends and sources both need it."""
