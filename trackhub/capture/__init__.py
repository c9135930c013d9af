"""From the values that a user logs to records in the journal, without making training wait."""
