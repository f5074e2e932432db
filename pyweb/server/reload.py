"""`serve --reload`: builds the site again when a developer's file changes, and has the open pages follow."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pyweb.errors import Error
from pyweb.server.bundle import find_files

_POLL_SECONDS = 0.25
# The page asks for its own HTML, past the service worker, until that no longer has this version in it.
_FOLLOWER = """
<script type="module">
  const page = location.pathname;
  const isOld = async (response) => response.ok && !(await response.text()).includes("VERSION");
  do await new Promise((resolve) => setTimeout(resolve, 500));
  while (!(await fetch(page, { cache: "no-store" }).then(isOld).catch(() => false)));
  location.reload();
</script>
"""
_log = logging.getLogger("pyweb")


def follower(version: str) -> bytes:
    """HTML for the end of a page, which reloads it once the server has another version of the site."""
    return _FOLLOWER.replace("VERSION", version).encode()


class Watcher:
    """Notices changes, from now on, to what `--include` would publish of `paths`."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._seen = self._snapshot()

    @contextmanager
    def calling(self, rebuild: Callable[[], None]) -> Iterator[None]:
        """Calls `rebuild` on a thread after each change, until the block ends. Its errors are only reported."""
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(rebuild, ended), name="pyweb-reload", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, rebuild: Callable[[], None], ended: threading.Event) -> None:
        latest = self._seen
        while not ended.wait(_POLL_SECONDS):
            previous, latest = latest, self._snapshot()
            if latest != previous or latest == self._seen:  # A file that is still changing may be half saved.
                continue
            self._seen = latest
            try:
                rebuild()
            except Exception as error:
                _log.warning("error: %s. The last good version is still served.", error)

    def _snapshot(self) -> object:
        """Polling sees what file events miss: a save by renaming, a folder made anew, a network drive."""
        try:
            found = find_files(self._paths, on_skip=lambda *_: None)
            stats = {path: path.stat() for paths in found.values() for path in paths}
        except (Error, OSError) as error:
            return str(error)
        return {path: (stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size) for path, stat in stats.items()}
