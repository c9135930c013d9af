"""What users call: loggers, handlers and the set-up helpers."""
