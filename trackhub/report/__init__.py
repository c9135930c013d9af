"""The HTML page that shows runs with no server."""
