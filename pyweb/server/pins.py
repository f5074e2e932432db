"""Every third-party file that the page runs, by version and hash."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pyweb.host.browser import tokenizer_pin


@dataclass(frozen=True)
class Pin:
    registry: Literal["npm", "pip"]
    name: str
    version: str
    size: int
    """The total size of its files in bytes, for the progress bar."""
    files: Mapping[str, str]
    """The SHA-256 of each file that we keep, by its path in the package. A whole wheel is listed by its name."""
    platform: str = "pyemscripten_2026_0_wasm32"
    """The platform tag of the wheel that pip downloads."""


PYODIDE_PYTHON = "3.14"
PYODIDE_BYTECODE = b"\x2b\x0e\r\n"
"""The `importlib.util.MAGIC_NUMBER` of Pyodide's Python, with which its .pyc files begin."""

PYODIDE = Pin(
    "npm",
    "pyodide",
    "314.0.8",
    13_530_536,
    {
        "pyodide.mjs": "1bb8cc14f9405aaa7cd4e00c12edd0a8539de9cc026618d6ee5a9663f367dc70",
        "pyodide.asm.mjs": "22514b8be6980e28a02c8b1d6387ce8dfe666fc4edf8d547cff5dce29ff4d972",
        "pyodide.asm.wasm": "e14d49ceca9b4a0e274ea918f3a898de2d3880b6e5573a6cfe1a2267ecc70329",
        "pyodide-lock.json": "5dc2fc119108bc148c7457dc86e7675b5c87e1cafd420b9c34c1eaef7b36c010",
        "python_stdlib.zip": "2bd3394a145bfbbe5bbc9d9d6ab9136abbb986c6fef6c142b3a2962227aa5c28",
    },
)
TOKENIZERS = Pin(
    "npm", tokenizer_pin.PACKAGE, tokenizer_pin.VERSION, 36_601, {tokenizer_pin.FILE: tokenizer_pin.SHA256}
)
MARKED = Pin(
    "npm",
    "marked",
    "18.4.2",
    62_034,
    {"lib/marked.esm.js": "04084ba8bdd3c68a4aa98b15159f931efa5177cfc2347e9924eda880c174fe8f"},
)
DOMPURIFY = Pin(
    "npm",
    "dompurify",
    "3.5.1",
    89_068,
    {"dist/purify.es.mjs": "28fc777156fb3fcd565e6cd6521743b8928191517ea795c8a86913bfd1c8b8d7"},
)
NUMPY = Pin(
    "pip",
    "numpy",
    "2.6.0rc1",
    5_271_487,
    {
        "numpy-2.6.0rc1-cp314-cp314-pyemscripten_2026_0_wasm32.whl": (
            "e716de8a724cf127b8a0accf200d13cc1f985021dfa99894085ea60c16755da8"
        )
    },
)
JINJA = Pin(
    "pip",
    "jinja2",
    "3.1.6",
    134_899,
    {"jinja2-3.1.6-py3-none-any.whl": "85ece4451f492d0c13c5dd7c13a64681a86afae63a5f347908daf103ce6d2f67"},
)
# MarkupSafe has no wasm wheel, but runs without its C extension. Its Python files come from another platform's
# wheel, since pip would run a build for the source archive.
MARKUPSAFE = Pin(
    "pip",
    "markupsafe",
    "3.0.4",
    15_481,
    {
        "markupsafe/__init__.py": "f16b1936306299dc0ed098d142949dd00c2979dab90125cabeda5e09a5383f33",
        "markupsafe/_native.py": "da9b64278d3209ca7d92adcbd4daa98237e9641fa86e789828514a50e9078784",
        "markupsafe-3.0.4.dist-info/licenses/LICENSE.txt": (
            "4631ec0db5fd90a547e336817264c6798214338146f8ac94b4a57f96ee8c9ec4"
        ),
    },
    platform="win_amd64",
)

PINS = (PYODIDE, TOKENIZERS, MARKED, DOMPURIFY, NUMPY, JINJA, MARKUPSAFE)

HIGHLIGHTER = Pin(
    "npm",
    "@highlightjs/cdn-assets",
    "11.13.0",
    137_488,
    {"es/highlight.min.js": "a1806228df2f7af236ad7ef99afddcbd020a496103a62022edf16dc92308d995"},
)
TEMML = Pin(
    "npm",
    "temml",
    "0.14.0",
    478_952,
    {"dist/temml.mjs": "09e55a0c364d35b8ef66be49486b90884240a7e66c463a825e096faf27b0d59d"},
)

TYPESETTING = {"highlighter": HIGHLIGHTER, "temml": TEMML}
"""The libraries for code and maths, by their names in site.json. A page fetches one only when an answer needs it."""
