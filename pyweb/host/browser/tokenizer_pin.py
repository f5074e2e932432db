"""The pinned build of the JavaScript tokenizer. Both the server and the browser host need it."""

PACKAGE = "@huggingface/tokenizers"
VERSION = "0.2.0"
FILE = "dist/tokenizers.min.mjs"
SHA256 = "258e46332101335ce8d95aed7745b19ac3b46d37f3e159a89cf894c2ea9b1d3a"

BESIDE_PACKS = f"tokenizers-{VERSION}.js"
"""A site keeps a copy by this name in the folder that holds its packs' folders."""
CDN = "https://cdn.jsdelivr.net/npm"
