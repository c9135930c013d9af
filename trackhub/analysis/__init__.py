"""Questions about finished or live runs: comparing, ranking and exporting."""
