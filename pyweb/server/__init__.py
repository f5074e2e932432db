"""Builds a site (the page, the browser runtime and the packs), and serves or exports it."""
