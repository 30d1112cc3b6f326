"""The stages between the source files and the submission, and the checks on their values."""
