"""Shared by the benchmarks and the tests: synthetic models, and ways to run Python in a browser."""
