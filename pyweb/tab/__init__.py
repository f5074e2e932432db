"""Opens a model in a browser's tab. A checkpoint or GGUF file is read by ranges, converted on the GPU, and stored."""
