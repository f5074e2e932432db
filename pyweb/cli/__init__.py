"""The command line: one file a command."""

import io
import logging
import sys

import typer

from pyweb.cli import cache
from pyweb.cli.bench import bench
from pyweb.cli.convert import convert
from pyweb.cli.doctor import doctor
from pyweb.cli.embed import embed
from pyweb.cli.export import export
from pyweb.cli.fit_router import fit_router
from pyweb.cli.perplexity import perplexity
from pyweb.cli.run import run
from pyweb.cli.serve import serve
from pyweb.cli.terminal import notice
from pyweb.errors import Error

app = typer.Typer(
    help="Language models on WebGPU, natively and in a browser tab.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (run, serve, export, convert, fit_router, embed, perplexity, bench, doctor):
    app.command()(command)
app.add_typer(cache.app, name="cache")


class _Notices(logging.Handler):
    """Looks standard error up each time, since progress bars replace it while they are drawn."""

    def emit(self, record: logging.LogRecord) -> None:
        notice(record.getMessage())


def main() -> None:
    logging.basicConfig(handlers=[_Notices()])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 must not end the answer
    try:
        app(prog_name="pyweb")
    except Error as error:
        notice(f"error: {error}")
        sys.exit(1)
