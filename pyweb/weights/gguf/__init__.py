"""Reads GGUF, the format of llama.cpp. A tab has no `gguf` library, so nothing here uses it."""

CONVERTER = "gguf2"
"""Part of the cache's key. Raise its number when the same file would give a different pack."""
