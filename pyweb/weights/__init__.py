"""Weights on disk: finding a model, converting it to a pack (pyweb's own format; docs/packs.md), and reading packs."""
