"""Images in prompts: reading them, the processors that size and tile them, and the towers that encode them."""
