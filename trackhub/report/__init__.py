"""Seeing runs with no server: the HTML page, rankings and exports."""
