"""Jobs of many requests: OpenAI's batch files on one machine, and Ray Data on several."""
