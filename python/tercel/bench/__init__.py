"""The benchmarks behind `tercel bench`."""
