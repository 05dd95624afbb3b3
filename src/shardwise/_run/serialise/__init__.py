"""Arrays, keys and pytrees as plain data, and files that a crash cannot tear."""
