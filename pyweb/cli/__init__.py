"""The command line. Each command is a function in a file of its name, and its docstring is its help.

Every command's file is imported at start-up, so slow imports (wgpu, anything from `server`) stay inside functions.
"""

import errno
import logging
import sys

import typer

from pyweb import early_interrupt
from pyweb.cli import cache
from pyweb.cli.batch import batch
from pyweb.cli.bench import bench
from pyweb.cli.convert import convert
from pyweb.cli.doctor import doctor
from pyweb.cli.embed import embed
from pyweb.cli.export import export
from pyweb.cli.fit_router import fit_router
from pyweb.cli.perplexity import perplexity
from pyweb.cli.rerank import rerank
from pyweb.cli.run import run
from pyweb.cli.serve import serve
from pyweb.cli.terminal import notice, standard_streams
from pyweb.cli.transcribe import transcribe
from pyweb.errors import Error

app = typer.Typer(
    help="Language models on WebGPU, natively and in a browser tab.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, serve, export, convert, fit_router, embed, rerank, transcribe, batch, perplexity, bench, doctor):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def main() -> None:
    """Runs a command. A failure becomes one line on standard error, and exit status 1."""
    logging.basicConfig(handlers=[_NoticeHandler()])
    try:
        early_interrupt.restore()
        with standard_streams():
            app(prog_name="pyweb")
        return
    except KeyboardInterrupt:  # Typer handles Ctrl-C during a command. This is for one just before or after.
        sys.exit(130)
    except Error as error:
        notice(f"error: {error}")
    except OSError as error:
        if not _is_closed_pipe(error):  # The output's reader has gone, as after `| head`, which needs no message.
            notice(f"error: {error}; check the disk, and where the input comes from and the output goes")
    except MemoryError:
        notice("error: the machine is out of memory; use a smaller model, context or input")
    sys.exit(1)


def _is_closed_pipe(error: OSError) -> bool:
    """Windows reports a write to a closed pipe as an invalid argument."""
    on_windows = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return on_windows or isinstance(error, BrokenPipeError)


class _NoticeHandler(logging.Handler):
    """A StreamHandler would keep the original standard error, which progress bars replace while they are drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())
