"""Draft a registry from the files in a directory. `drafting.draft_registry` calls the other modules in order."""
