"""The roles of columns and files, and the alignment of their rows."""
