"""A compiled program as plain data, and the files that hold it and its arguments."""
