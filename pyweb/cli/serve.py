import contextlib
import dataclasses
import os
import re
import ssl
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from pyweb.cli import options
from pyweb.cli.terminal import notice, printable, progress_bars
from pyweb.engine.settings import whole_number
from pyweb.errors import BadArgument
from pyweb.loader import check_options
from pyweb.results import Progress
from pyweb.weights.pack import Pack
from pyweb.weights.source import Origin

_KEY_VARIABLE = "PYWEB_API_KEY"


def serve(
    models: options.ModelsOption = None,
    adapter: options.FirstAdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    script: options.ScriptOption = None,
    page: options.PageOption = None,
    includes: options.IncludeOption = None,
    packages: options.PackageOption = None,
    add_models: options.AddModelsOption = True,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port to listen on; 0 picks a free one.")] = 8000,
    cert: Annotated[Path | None, typer.Option(help="A PEM certificate chain, for https.")] = None,
    key: Annotated[Path | None, typer.Option(help="Its private key, unless that is in the same file.")] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A public name of this server. May repeat.")] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="Another site that may use the packs and API, or * for all. May repeat.")
    ] = None,
    api: Annotated[bool, typer.Option("--api", help="Also run the models here, behind OpenAI's routes.")] = False,
    api_key: Annotated[str | None, typer.Option(help=f"The key that API clients send; or set {_KEY_VARIABLE}.")] = None,
    device: Annotated[str, typer.Option(help="Where the API's models run: auto, gpu or cpu.")] = "auto",
    kv_cache_tokens: options.KvCacheTokensOption = None,
    check: Annotated[bool, typer.Option("--check", help="Try the page once in Chromium, and exit.")] = False,
    reload: Annotated[bool, typer.Option("--reload", help="Follow edits to the script and its files.")] = False,
) -> None:
    """Serve a chat page, or your own script, that runs the model in the browser."""
    from pyweb.cli.site_options import build_site, load_for_api
    from pyweb.server.chromium import check_site, find_chromium
    from pyweb.server.http import create_app, is_loopback, listen, serve_until_stopped
    from pyweb.server.openai.runner import Runner
    from pyweb.server.packages import wheel_paths
    from pyweb.server.reload import Watcher
    from pyweb.server.runtime import ensure_runtime
    from pyweb.server.security import parse_host_name, parse_origin
    from pyweb.server.site import Site

    # The flags are checked, and the port is bound, before any download.
    hosts = [host.lower(), *map(parse_host_name, allow_host or [])]
    origins = [parse_origin(origin) for origin in allow_origin or []]
    _check_certificate(cert, key)
    if api and check:
        raise BadArgument("--check tries only the page; leave --api out")
    if reload and not script:
        raise BadArgument("--reload follows a script's files; name one with --script")
    if reload and check:
        raise BadArgument("--check tries the page only once; leave --reload out")
    if api:
        # Even on loopback, --allow-host means that a proxy or a tunnel brings in other machines.
        exposure = f"on {host}" if not is_loopback(host) else "with --allow-host" if allow_host else None
        api_key = _read_api_key(api_key, exposure)
    elif api_key is not None:
        raise BadArgument("--api-key guards only the API, and never the page or its packs; add --api, or leave it out")
    elif device != "auto":
        raise BadArgument("--device is for the API, since the page uses the visitor's GPU; add --api, or leave it out")
    elif kv_cache_tokens is not None:
        raise BadArgument("--kv-cache-tokens is for the API's models, not the page's; add --api, or leave it out")
    check_options(context, attention, device, kv_cache)
    if kv_cache_tokens is not None:
        whole_number("--kv-cache-tokens", kv_cache_tokens, least=context or 1)
    if check:
        find_chromium()
    opened: dict[Origin, Pack] = {}

    def build(progress: Progress) -> Site:
        site = build_site(
            models,
            quant,
            context,
            script=script,
            page=page,
            includes=includes,
            packages=packages,
            progress=progress,
            attention=attention,
            api=api,
            opened=opened,
            adapter=adapter,
            revision=revision,
            kv_cache=kv_cache,
            exact=exact,
        )
        return dataclasses.replace(site, reloads=reload, add_models=add_models)

    def rebuild() -> None:
        with progress_bars() as progress:
            app.state.replace_site(build(progress))
        notice("Reloaded.")

    # The watcher starts now, so that an edit during a model's download is not missed.
    edited = [path for path in (script, page, *(includes or ()), *wheel_paths(packages or ())) if path]
    watcher = Watcher(edited) if reload else None
    with contextlib.ExitStack() as stack:
        listener = None if check else stack.enter_context(listen(host, port))
        runner = stack.enter_context(Runner()) if api else None
        with progress_bars() as progress:
            site = build(progress)
            routes = None
            if runner:
                from pyweb.server.openai.routes import create_api  # Pydantic is slow to import.

                routes = create_api(runner, origins, api_key)
            app = create_app(site, ensure_runtime(progress), hosts=hosts, origins=origins, api=routes)
            if runner:
                if not site.packs:
                    raise BadArgument("--api has no model to run; name one with --model")
                load_for_api(runner, site.packs, device, context, attention, kv_cache, kv_cache_tokens, exact, progress)
        if listener is None:
            for finding in check_site(app, site):
                print(printable(finding), flush=True)
            return

        address, port = listener.getsockname()[:2]
        if not cert and not is_loopback(address):
            notice("Other machines' browsers offer WebGPU only behind https; give --cert and --key, or use a proxy.")
        served = ", ".join(f"{pack.name} ({pack.quant}, {pack.manifest.size / 1e6:,.1f} MB)" for pack in site.packs)
        notice(f"Serving {served or 'no model'}; Ctrl-C stops.")
        url = _url("https" if cert else "http", host, port)
        if runner:
            hardware = runner.catalog[site.packs[0].name].model.info.adapter
            notice(f"The API is at {url}v1, runs on {hardware}, and needs {'its' if api_key else 'no'} key.")
        print(url, flush=True)
        if watcher:
            stack.enter_context(watcher.calling(rebuild))
        serve_until_stopped(app, listener, cert, key, runner.stop if runner else None)


def _read_api_key(given: str | None, exposure: str | None) -> str | None:
    """`exposure` says how other machines can reach the API, which then needs a key. No error may quote the key."""
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is None and exposure:
        way_out = f"give --api-key, or set {_KEY_VARIABLE}"
        raise BadArgument(f"--api {exposure} would let other machines use this one's GPU; {way_out}")
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        source = _KEY_VARIABLE if given is None else "--api-key"
        raise BadArgument(f"{source} is empty or does not fit in a header; use printable ASCII, with no spaces")
    return key


def _check_certificate(cert: Path | None, key: Path | None) -> None:
    def refuse_password() -> NoReturn:
        raise BadArgument(f"the key in {key or cert} has a password; give a copy without one")

    if cert is None:
        if key is not None:
            raise BadArgument("--key needs its certificate; give --cert too")
        return
    for flag, path in (("--cert", cert), ("--key", key)):
        if path is not None and not path.is_file():
            raise BadArgument(f"{flag} {path} is not a file; give a PEM file's path")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except OSError as error:
        cause = (error.reason or "not PEM") if isinstance(error, ssl.SSLError) else error.strerror
        way_out = "give a PEM certificate, and its own key with --key"
        raise BadArgument(f"cannot use the certificate {cert} ({cause}); {way_out}") from error


def _url(scheme: str, host: str, port: int) -> str:
    # A browser gives WebGPU to localhost, but not to the address that means "every interface".
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}/" if ":" in host else f"{scheme}://{host}:{port}/"
