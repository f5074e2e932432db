"""Between text and tokens: the tokenizer, chat templates, output parsing, grammars and tool calls."""
