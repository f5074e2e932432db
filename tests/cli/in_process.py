"""Runs commands in this process, which is faster than starting Python and lets a test patch pyweb."""

import io
import subprocess
import sys
import tempfile
from unittest.mock import patch

import pytest

from pyweb.cli import main
from tests.cli.support import error_in, result_in


class Terminal(io.BytesIO):
    def isatty(self):
        return True


def pyweb(*arguments, piped=b"", encoding="utf-8", output=io.BytesIO):
    error_handlers = ("strict", "backslashreplace")  # Python's defaults for stdout and stderr.
    stdout, stderr = (io.TextIOWrapper(output(), encoding, each, "\n", write_through=True) for each in error_handlers)
    with tempfile.TemporaryFile("w+") as stdin:
        stdin.buffer.write(piped)
        stdin.seek(0)
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        with patch.multiple(sys, argv=["pyweb", *map(str, arguments)], **streams), pytest.raises(SystemExit) as ended:
            main()
    return subprocess.CompletedProcess(arguments, ended.value.code, stdout.buffer.getvalue(), stderr.buffer.getvalue())


def result_of(*arguments, **options):
    return result_in(pyweb(*arguments, "--json", **options))


def error_of(*arguments, **options):
    return error_in(pyweb(*arguments, **options))
