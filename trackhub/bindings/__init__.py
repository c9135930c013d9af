"""What an engine must offer to be logged."""
