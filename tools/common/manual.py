"""The text that quality is measured on: Python's manual, which comes with Python."""

from pydoc_data.topics import topics

MANUAL = "".join(text for _, text in sorted(topics.items()))
