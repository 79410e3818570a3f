"""What the machine code of a compiled kernel shows."""

import re
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

BODIES = Path(__file__).resolve().parents[2] / "crates/gpu/src/kernels/source"
NVDISASM = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin/nvdisasm"
MULTIPLY_ADDS = {"FFMA", "DFMA", "HFMA2", "IDP"}
# The sine of a huge number is worked out in an array on the stack, which is no spill.
TRIGONOMETRY_BYTES = 40


@dataclass(frozen=True)
class Loop:
    instructions: int
    multiply_adds: int


@dataclass(frozen=True)
class Kernel:
    # The file of its body, such as `gemm`.
    body: str
    macros: dict[str, str]
    registers: int
    spilled_bytes: int
    # Of the loops with the most multiply-adds of their own, the shortest.
    hot_loop: Loop | None

    @property
    def weights_per_turn(self) -> int | None:
        """The 4-bit weights that a turn of a GEMV's hot loop multiplies, once for each row. Other kernels have none."""
        if (self.body, self.macros.get("BITS")) != ("gemv", "4"):
            return None
        return 32 * int(self.macros["ITEM_COLUMNS"]) * int(self.macros["ROWS"])


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.run([NVDISASM, file.name], capture_output=True, text=True, check=True).stdout


def attribute(listing: str, name: str) -> int:
    found = re.search(rf"EIATTR_{name}\n.*?index@\(run\).*?\.word\s+(0x\w+)", listing, re.DOTALL)
    if found is None:
        raise ValueError(f"nvdisasm's listing has no {name}")
    return int(found[1], 16)


def hot_loop(listing: str) -> Loop | None:
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    # For each label that is jumped back to, the instruction after the last such jump.
    ends: dict[int, int] = {}
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+\s+)?([A-Z][A-Z0-9_.]*)(.*);", line):
            # The compiler also uses HFMA2.MMA to load constants.
            opcodes.append("MOV" if "-RZ, RZ" in instruction[2] else instruction[1].split(".")[0])
            target = re.search(r"\((\.L_x_\d+)\)", instruction[2])
            if opcodes[-1] == "BRA" and target and target[1] in labels:
                ends[labels[target[1]]] = len(opcodes)

    def count(places: set[int]) -> int:
        return sum(opcodes[place] in MULTIPLY_ADDS for place in places)

    loops = [set(range(start, end)) for start, end in ends.items()]
    own = [(count(loop.difference(*(inner for inner in loops if inner < loop))), -len(loop), loop) for loop in loops]
    most, _, loop = max(own, key=lambda entry: entry[:2], default=(0, 0, set()))
    return Loop(len(loop), count(loop)) if most else None


def read(entry: Path) -> Kernel:
    """Reads an entry of the kernel cache: a checksum, the source, a line of sizes and the cubin."""
    contents = entry.read_bytes()[8:]
    start = contents.index(b"\x7fELF")
    source, listing = contents[:start].decode(), disassemble(contents[start:])
    entry_point = source[source.rindex("KERNEL void run(") :]
    body = next(path.stem for path in BODIES.iterdir() if path.read_text() in entry_point)
    macros = dict(re.findall(r"^#define (\w+) (.*)$", source, re.MULTILINE))
    excused = TRIGONOMETRY_BYTES if re.search(r"\b(sin|cos|tan)\(", source) else 0
    spilled = max(attribute(listing, "FRAME_SIZE") - excused, 0)
    return Kernel(body, macros, attribute(listing, "REGCOUNT"), spilled, hot_loop(listing))
