"""OpenAI's routes, answered by the native engine.

The server's event loop only moves bytes. All that takes thought, from parsing a body to writing the answer's JSON,
happens on the runner's thread.
"""
