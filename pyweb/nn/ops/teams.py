"""A team is a few neighbouring threads that sum together; see shaders/lib/teams.wgsl."""

from dataclasses import dataclass

from pyweb.host.protocols import Capabilities


@dataclass(frozen=True)
class Teams:
    threads: int
    """The threads in a workgroup."""
    lanes: int
    """The threads in a team."""
    subgroups: bool

    @classmethod
    def of(cls, gpu: Capabilities, threads: int, lanes: int) -> "Teams":
        """Teams of `lanes` threads, or of a subgroup's width if that is less."""
        lanes = min(lanes, gpu.subgroup_size or lanes)
        return cls(threads, lanes, subgroups=gpu.subgroup_size > 0 and lanes > 1)

    @property
    def count(self) -> int:
        return self.threads // self.lanes

    @property
    def scratch_bytes(self) -> int:
        """The workgroup memory that summing a `vec4f` takes."""
        return 0 if self.subgroups or self.lanes == 1 else self.threads * 16

    def __str__(self) -> str:
        if self.lanes == 1:
            return "one thread each, with no barriers"
        means = "subgroups" if self.subgroups else "workgroup memory (no subgroups)"
        return f"teams of {self.lanes} summing through {means}"
