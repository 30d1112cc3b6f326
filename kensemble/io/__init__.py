"""Convert between files and columns: the table readers, the submission writer, the cache and scratch space."""
