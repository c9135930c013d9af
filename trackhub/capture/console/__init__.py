"""Keeping what an attempt prints."""
