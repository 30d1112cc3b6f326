"""The contract between kensemble and its plugins."""
