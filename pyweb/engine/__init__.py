"""Runs a network on a device: uploading, recording programs, prefill and the decode loop."""
