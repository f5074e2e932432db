"""Between text and tokens: the tokenizer, chat templates, streaming and stopping."""
