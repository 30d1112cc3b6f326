"""Parse and validate a registry's YAML, and resolve it to an immutable `ResolvedRegistry`."""
