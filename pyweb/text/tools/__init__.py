"""Tool calls: describing tools to a model, holding it to their schemas, and reading the calls that it writes."""
