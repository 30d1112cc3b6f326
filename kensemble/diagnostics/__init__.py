"""Statistics of sources, draws and past runs. Nothing here writes a submission."""
