"""The Python API: take what a notebook holds, call one job, and wrap its record. `kensemble` exports the names."""
