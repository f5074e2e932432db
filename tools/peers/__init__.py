"""Times pyweb beside other runtimes on one GPU. Run it with `python -m tools.peers`."""
