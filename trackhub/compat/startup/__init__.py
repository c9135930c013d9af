"""The folder that `trackhub exec` puts on `PYTHONPATH`."""
