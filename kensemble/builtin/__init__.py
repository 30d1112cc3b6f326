"""The built-in plugins, written against the same contract as users' plugins. `registry.catalog` lists the modules."""
