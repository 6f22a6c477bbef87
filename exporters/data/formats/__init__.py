"""One reader per file format. Each returns a Table, and imports its library only when it is called."""
