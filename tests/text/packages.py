"""Fetches packages that a test needs without installing them in the environment."""

import subprocess
import sys


def pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--disable-pip-version-check"]
    done = subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
