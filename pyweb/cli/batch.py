import asyncio
import itertools
import json
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from pyweb.cli import options
from pyweb.cli.terminal import notice, progress_bars
from pyweb.errors import BadArgument, Error
from pyweb.loader import check_options, open_pack


def batch(
    requests: Annotated[Path, typer.Argument(help="A request on each line, in OpenAI's batch format.")],
    output: Annotated[Path, typer.Argument(help="Gets a record for each. If it has some, the job goes on from there.")],
    models: Annotated[
        list[str] | None, typer.Option("--model", help=f"{options.SOURCES} May repeat.", show_default="the file's")
    ] = None,
    adapter: options.FirstAdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    kv_cache_tokens: options.KvCacheTokensOption = None,
) -> None:
    """Answer a file of requests, and resume if stopped."""
    from pyweb.bulk.files import is_error, read_requests, recorded
    from pyweb.bulk.job import answer_lines
    from pyweb.cli.site_options import load_for_api
    from pyweb.server.openai.runner import Runner
    from pyweb.weights.atomic import locked

    def refuse_second_run() -> NoReturn:
        raise BadArgument(f"another run is writing {output}; wait for it, or name another output file")

    check_options(context, attention, device, kv_cache)
    for path in requests, output:
        if path.exists() and not path.is_file():
            raise BadArgument(f"{path} is not a regular file, which a job needs in order to resume; name one")
    if not (total := sum(1 for _ in read_requests(requests))):
        raise BadArgument(f"{requests} has no requests; give one on each line")
    if not any(line.peek("url") for line in read_requests(requests)):
        raise BadArgument(
            f"no line of {requests} is a JSON object with a url; "
            "give one whole request on each line, in OpenAI's batch format, with no array around them"
        )
    named = (line.peek("body", "model") for line in read_requests(requests))
    sources = models or ([adapter] if adapter else [*itertools.islice(filter(None, named), 1)])
    if not sources:
        raise BadArgument(f"no line of {requests} has a body that names a model; name one with --model")

    done = failed = 0
    with locked(output, refuse_second_run), progress_bars() as progress, ExitStack() as stack:
        if output.exists():
            with output.open("r+b") as earlier:
                for record in recorded(earlier, read_requests(requests)):
                    done, failed = done + 1, failed + is_error(record)
        if 0 < done < total:
            notice(f"Going on after {done:,} of {total:,} requests.")
        if done < total:
            runner = stack.enter_context(Runner())
            packs = [asyncio.run(open_pack(sources[0], quant, progress, adapter, revision))]
            packs += [asyncio.run(open_pack(source, quant, progress)) for source in sources[1:]]
            load_for_api(runner, packs, device, context, attention, kv_cache, kv_cache_tokens, exact, progress)
            runner.catalog.aliases = {source: pack.name for source, pack in zip(sources, packs, strict=True)}
            file = stack.enter_context(output.open("ab"))
            progress("batch", done, total)
            lines = itertools.islice(read_requests(requests), done, None)
            for record in stack.enter_context(closing(answer_lines(runner, lines))):
                file.write(record)
                file.flush()
                done, failed = done + 1, failed + is_error(record)
                progress("batch", done, total)
            os.fsync(file.fileno())
    if failed == done:
        last = json.loads(record)["error"]["message"]
        raise Error(f"every request was refused, as in {last}; then remove {output}, and try again")
    notice(f"{output} is complete: {done - failed:,} answered, {failed:,} refused.")
