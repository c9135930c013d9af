"""Ideas that every other package shares, each with one owner. Imports nothing else of trackhub."""
