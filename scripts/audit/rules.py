"""What a run must do to pass."""

from collections.abc import Iterator
from dataclasses import dataclass

from audit.kernels import Kernel

MULTIPROCESSORS = 132
LEAST_BLOCKS = MULTIPROCESSORS // 2
LEAST_USE = 0.8
LEAST_ARITHMETIC = 0.6
MOST_INSTRUCTIONS_PER_WEIGHT = 4
# The share of the work whose launches must fill the card.
MAIN_WORK = 0.9
# Such a card does about this many multiply-adds in the time that it moves a byte.
MULTIPLY_ADDS_PER_BYTE = 10
GEMMS = {"gemm", "matmul", "conv"}


@dataclass(frozen=True)
class Launch:
    number: int
    kernel: Kernel
    blocks: int
    threads: int
    # The bytes of the sectors that its warps load, the bytes of those that they ask for, and the bytes that they store.
    fetched: int
    used: int
    stored: int
    multiply_adds: int

    @property
    def work(self) -> float:
        return self.fetched + self.stored + self.multiply_adds / MULTIPLY_ADDS_PER_BYTE

    @property
    def use(self) -> float:
        return self.used / self.fetched if self.fetched else 1.0

    @property
    def arithmetic(self) -> float | None:
        loop = self.kernel.hot_loop
        return loop.multiply_adds / loop.instructions if loop else None

    @property
    def instructions_per_weight(self) -> float | None:
        loop, weights = self.kernel.hot_loop, self.kernel.weights_per_turn
        return loop.instructions / weights if loop and weights else None


def main_launches(launches: list[Launch]) -> set[int]:
    """The numbers of the fewest launches that do the main share of the work."""
    left, numbers = MAIN_WORK * sum(launch.work for launch in launches), set()
    for launch in sorted(launches, key=lambda launch: -launch.work):
        if left > 0:
            numbers.add(launch.number)
        left -= launch.work
    return numbers


def faults(launch: Launch, is_main: bool) -> Iterator[str]:
    """The rules that a launch breaks, each worded to follow a count of launches."""
    if launch.kernel.spilled_bytes:
        yield "spilling"
    if is_main and launch.blocks < LEAST_BLOCKS:
        yield f"under {LEAST_BLOCKS} blocks"
    if is_main and launch.use < LEAST_USE:
        yield f"using under {LEAST_USE:.0%} of their bytes"
    if launch.kernel.body in GEMMS and (launch.arithmetic or 0) < LEAST_ARITHMETIC:
        yield f"under {LEAST_ARITHMETIC:.0%} multiply-adds"
    if launch.kernel.weights_per_turn and not 0 < (launch.instructions_per_weight or 0) <= MOST_INSTRUCTIONS_PER_WEIGHT:
        yield f"over {MOST_INSTRUCTIONS_PER_WEIGHT} instructions a weight"
