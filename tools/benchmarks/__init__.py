"""The benchmarks behind the docs' figures. Comparisons with other runtimes are in tools/peers."""
