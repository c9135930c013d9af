"""The `setup_*` helpers, and the handlers that they attach."""
