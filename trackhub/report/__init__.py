"""All drawing: the HTML page, its server, and the pictures in notebooks."""
