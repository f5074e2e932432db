"""Makes Ctrl-C end the `pyweb` command quietly while its imports still run. The package imports this first."""

import os
import signal
import sys
from pathlib import Path


def restore() -> None:
    """From now on Ctrl-C raises `KeyboardInterrupt`, as usual."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _leave(*_: object) -> None:
    os._exit(130)  # An exception would do no good: NumPy's import turns it into an ImportError.


def _is_the_command() -> bool:
    """While `python -m pyweb` imports the package, the program's name is "-m"."""
    program = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return Path(program).name in ("pyweb", "pyweb.exe")


if _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
