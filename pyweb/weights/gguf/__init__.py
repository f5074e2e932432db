"""Turns a GGUF file, the format of llama.cpp, into a pack. Native only."""
