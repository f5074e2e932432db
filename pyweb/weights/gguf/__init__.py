"""Turns a GGUF file, the format of llama.cpp, into a pack. Native only."""

CONVERTER = "gguf2"
"""Part of the cache's key. Raise its number when the same file would give a different pack."""
