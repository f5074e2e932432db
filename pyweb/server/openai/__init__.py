"""The OpenAI-compatible API, answered by the native engine.

The server's event loop only moves bytes. Everything slow, from parsing a body to writing the answer's JSON, runs on
the `Runner`'s thread.
"""
