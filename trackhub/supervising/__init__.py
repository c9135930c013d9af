"""The parent process of `trackhub exec`: it passes everything on, and adds to the runs what only a parent can know."""
