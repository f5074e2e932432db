"""Weights at rest: checkpoints, packs, and the formats that hold their numbers."""
