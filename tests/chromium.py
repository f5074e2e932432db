"""The Chromium that every browser test drives."""

import os
import shutil

import pytest

# The first flag allows SwiftShader, the software adapter; the rest keep Chromium off the network.
CHROMIUM_FLAGS = [
    "--enable-unsafe-webgpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]

# The headless shell is Chromium without its windows, which take a second to open even where nobody sees them.
NAMES = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]


def chromium_path():
    """The program in $CHROMIUM, or else one on PATH. A missing browser fails the test; it never skips it."""
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else NAMES
    for name in names:
        if path := shutil.which(name):
            return path
    pytest.fail(f"Found no {' or '.join(names)}: install Chromium, or set CHROMIUM to its path.", pytrace=False)
