"""Tool calls: describing tools to a model, constraining it to their schemas, and parsing the calls that it writes."""
