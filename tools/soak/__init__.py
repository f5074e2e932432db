"""The soak test: `python -m tools.soak`."""
