"""What a timing found out about a GPU, which decides among the product kernels. engine/tuner.py measures it."""

from dataclasses import dataclass, replace

_MARGIN = 1.15
"""How much faster a kernel that rounds its inputs must be to be worth the rounding."""


@dataclass(frozen=True)
class Tuning:
    """The defaults stand until the GPU is timed. They round nothing, and split products enough to fill a large GPU."""

    cores: int = 128
    f32_teraflops: float = 0.0
    int8_teraflops: float = 0.0
    matrix_units_teraflops: float = 0.0
    """A speed is 0 if the GPU lacks what the kernel needs, or if the kernel's results were wrong."""

    @property
    def uses_int8(self) -> bool:
        return self.int8_teraflops > _MARGIN * self.f32_teraflops

    @property
    def uses_matrix_units(self) -> bool:
        return self.matrix_units_teraflops > max(_MARGIN * self.f32_teraflops, self.int8_teraflops)

    def exact(self) -> "Tuning":
        """The same, without the kernels that round their inputs."""
        return replace(self, int8_teraflops=0.0, matrix_units_teraflops=0.0)
