"""Times pyweb beside other runtimes on one GPU: `python -m tools.peers`."""
