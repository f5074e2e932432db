"""Chooses a release of each package that a script needs, with resolvelib, and explains why there is none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from resolvelib import AbstractProvider, BaseReporter, ResolutionImpossible, ResolutionTooDeep, Resolver
from resolvelib.structs import Matches, RequirementInformation

from pyweb.errors import BadArgument, Error, Unsupported
from pyweb.results import Progress
from pyweb.server.packages.package import Package
from pyweb.server.packages.sources import Distribution, Index

# Each release that is tried is downloaded. Without a limit, a package that needs PyTorch would be followed back to
# some early release that did not.
_RELEASES_TRIED = 5
_MAX_ROUNDS = 2000

# As in pip, `name[extra]` is resolved as a package of its own, which needs the same release of `name`.
_Key = tuple[str, tuple[str, ...]]


class _Candidate(NamedTuple):
    package: Package
    extras: tuple[str, ...]


_Cause = RequirementInformation[Requirement, _Candidate]


def resolve(
    requirements: Sequence[Requirement], fixed: Sequence[Package], distribution: Distribution, progress: Progress
) -> list[Package]:
    """The packages to fetch for `requirements`. The `fixed` ones are on the site already, in the only version."""
    provider = _Provider(requirements, fixed, distribution, progress)
    try:
        chosen = Resolver(provider, BaseReporter()).resolve(requirements, _MAX_ROUNDS).mapping
    except ResolutionImpossible as error:
        raise provider.explain(list(error.causes)) from None
    except ResolutionTooDeep:
        raise BadArgument("the packages have too many combinations of versions to try; pin some of them") from None
    for requirement in requirements:
        package, extras = chosen[provider.identify(requirement)]
        if package.filename and (unknown := set(extras) - package.extras):
            way_out = f"choose from {', '.join(sorted(package.extras))}" if package.extras else "leave it out"
            raise BadArgument(f"{package.name} {package.version} has no extra called {min(unknown)}; {way_out}")
    return [package for _, (package, extras) in sorted(chosen.items()) if not extras and package not in fixed]


class _Provider(AbstractProvider[Requirement, _Candidate, _Key]):
    def __init__(
        self, roots: Sequence[Requirement], fixed: Sequence[Package], distribution: Distribution, progress: Progress
    ) -> None:
        self._index, self._distribution, self._progress = Index(), distribution, progress
        self._fixed = {package.name: package for package in fixed}
        self._builds: dict[str, Package] = {}
        self._needed_by: dict[str, Package | None] = {canonicalize_name(root.name): None for root in roots}
        for root in roots:
            if root.url and (name := canonicalize_name(root.name)) not in self._fixed:
                if not (package := self._index.download(f"{name} @ {root.url}")):
                    raise Unsupported(f"the wheel of {name} is not for the browser's Python; name another")
                self._fixed[name] = package

    def identify(self, requirement_or_candidate: Requirement | _Candidate) -> _Key:
        if isinstance(each := requirement_or_candidate, _Candidate):
            return each.package.name, each.extras
        return canonicalize_name(each.name), tuple(sorted(map(canonicalize_name, each.extras)))

    def get_preference(self, identifier: _Key, *_: Any, **state: Any) -> tuple[bool, _Key]:
        is_in_conflict = any(self.identify(cause.requirement) == identifier for cause in state["backtrack_causes"])
        return not is_in_conflict, identifier

    def find_matches(
        self,
        identifier: _Key,
        requirements: Mapping[_Key, Iterator[Requirement]],
        incompatibilities: Mapping[_Key, Iterator[_Candidate]],
    ) -> Matches[_Candidate]:
        name, extras = identifier
        versions = SpecifierSet()
        for requirement in (*requirements[identifier], *requirements.get((name, ()), ())):
            versions &= requirement.specifier
        failed = [candidate.package for candidate in incompatibilities[identifier]]
        return lambda: (_Candidate(each, extras) for each in self._releases(name, versions) if each not in failed)

    def is_satisfied_by(self, requirement: Requirement, candidate: _Candidate) -> bool:
        return requirement.specifier.contains(candidate.package.version, prereleases=True)

    def get_dependencies(self, candidate: _Candidate) -> Iterable[Requirement]:
        package, extras = candidate
        needed = package.requirements(extras)
        for requirement in needed:
            self._needed_by.setdefault(name := canonicalize_name(requirement.name), package)
            if requirement.url and name not in self._fixed:
                raise Unsupported(f"{package.name} needs {name} from a URL; give that package's wheel to --package")
        return [Requirement(f"{package.name}=={package.version}"), *needed] if extras else needed

    def _releases(self, name: str, versions: SpecifierSet) -> Iterator[Package]:
        """Downloads the releases that can run in the browser, one by one and the best first."""
        if fixed := self._fixed.get(name):
            if versions.contains(fixed.version, prereleases=True):
                yield fixed
            return
        self._progress("packages", 0, 0)
        build = self._distribution.builds.get(name)
        is_library = build is not None and build.is_library
        if build and not versions.contains(build.version, prereleases=True):
            build = None
        # Pyodide tests its builds together, so what one of them needs comes from there if it can.
        parent = self._needed_by.get(name)
        if build and parent and parent.depends is not None:
            yield self._build(name)
            build = None
        for _ in range(0 if is_library else _RELEASES_TRIED):
            if not (package := self._index.newest(name, versions)):
                break
            if build and build.version > package.version:
                yield self._build(name)
                build = None
            if not package.is_placeholder:
                yield package
            versions &= f"<{package.version.public}"
        if build:
            yield self._build(name)

    def _build(self, name: str) -> Package:
        if name not in self._builds:
            self._builds[name] = self._distribution.download(self._distribution.builds[name])
        return self._builds[name]

    def explain(self, causes: Sequence[_Cause]) -> Error:
        """The error for the first package that could not be chosen, which names what needs it."""
        name = canonicalize_name(causes[0].requirement.name)
        # Older releases of a package fail as its newest did, so only that one is named.
        newest: dict[str | None, _Cause] = {}
        for cause in causes:
            if canonicalize_name(cause.requirement.name) == name:
                newest.setdefault(cause.parent.package.name if cause.parent else str(cause.requirement), cause)
        needs = " and ".join(map(self._describe, newest.values()))
        if fixed := self._fixed.get(name):
            return BadArgument(f"{needs}, but the site has {name} {fixed.version}; ask for versions that allow it")
        if usable := next(self._releases(name, SpecifierSet()), None):
            newest_usable = f"the newest is {usable.version}"
            return BadArgument(f"{needs}, but no release for the browser fits ({newest_usable}); allow other versions")
        return Unsupported(
            f"{needs}, which cannot run in a browser: the index has no pure or wasm wheel of it, and Pyodide no build; "
            "check the name, or keep it for native runs with the marker sys_platform != 'emscripten'"
        )

    def _describe(self, cause: _Cause) -> str:
        wanted = f"{cause.requirement.name}{cause.requirement.specifier}"
        if not cause.parent:
            return f"the script needs {wanted}"
        package = cause.parent.package
        text, above = f"{package.name} {package.version}", self._needed_by[package.name]
        while above:
            text, above = f"{above.name} -> {text}", self._needed_by[above.name]
        return f"{text} needs {wanted}"
