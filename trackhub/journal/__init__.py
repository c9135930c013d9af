"""The run folder and its records: writing and reading."""
