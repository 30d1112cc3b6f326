"""The checks that reject a wrong input or output. `sequence` runs them; `kensemble.checks` has their names."""
