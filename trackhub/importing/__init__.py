"""Importing: a source's records are checked, masked and written to a run folder, and delivered from there."""
