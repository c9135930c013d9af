"""Sources: they find the runs in another tracker's files, and yield their records."""
