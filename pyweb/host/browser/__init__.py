"""The host in Pyodide: `navigator.gpu`, `fetch`, and the JavaScript tokenizer."""
