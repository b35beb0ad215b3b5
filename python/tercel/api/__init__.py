"""The classes of the Python API, which the `tercel` package exports."""
