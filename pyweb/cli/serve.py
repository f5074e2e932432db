"""`pyweb serve`: the chat page, which runs the model in the visitor's browser."""

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
from typing import Annotated

import typer

from pyweb import models
from pyweb.cli.options import DEFAULT_MODEL, ContextOption, ModelOption, QuantOption
from pyweb.cli.terminal import notice, progress_bars
from pyweb.errors import BadArgument
from pyweb.settings import whole_number
from pyweb.sources import open_pack

SHUTDOWN_SECONDS = 2


def serve(
    model: ModelOption = DEFAULT_MODEL,
    quant: QuantOption = "auto",
    context: ContextOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on; 0 picks a free one.")] = 8000,
) -> None:
    """Serve a chat page that runs the model in the browser."""
    # Imported late, so that the other commands start without them.
    import uvicorn

    from pyweb.server.app import create_app
    from pyweb.server.runtime import ensure_runtime

    context = None if context is None else whole_number("context", context, least=2)
    # The port is taken first, so that a busy one fails before any download.
    with _listen(host, port) as listener:
        with progress_bars() as progress:
            pack = asyncio.run(open_pack(model, quant, progress))
            # A context or config that the page would refuse is better heard of here.
            models.build(pack.config, context, embeds=pack.pooling is not None)
            ensure_runtime(progress)
        app = create_app([pack], context=context)

        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            notice("Other machines can reach this server, but their browsers offer WebGPU only behind https.")
        notice(f"Serving {pack.name} ({pack.quant}, {pack.size / 1e6:,.1f} MB); Ctrl+C stops.")
        print(_url(address, port), flush=True)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS)
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise BadArgument(f"--port is {port}; choose one from 0 to 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise BadArgument(f"--host {host!r} is not a known address; give one of this machine's.") from error
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BadArgument(f"Port {port} is in use; choose another with --port, or 0 for any free one.") from error
        cause = os.strerror(error.errno) if error.errno else error
        raise BadArgument(f"Cannot listen on {host}, port {port}: {cause}; choose another --host or --port.") from error


def _url(address: str, port: int) -> str:
    # A browser gives WebGPU to localhost, but not to the address that means "every interface".
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
