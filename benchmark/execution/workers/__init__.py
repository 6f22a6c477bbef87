"""Worker processes: the fork server, the parent-side handles and the code that runs a cell."""
