"""One module for each command's work. A job gives back a record and prints nothing."""
