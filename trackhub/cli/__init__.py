"""The `trackhub` command."""
