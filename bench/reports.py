"""Reads what a measuring process reports, and prints Markdown tables."""

import json
import subprocess
import sys
from typing import Any


def report(*command: object) -> Any:
    """What a command prints as JSON, or None if it fails."""
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        print(f"{command[0]} failed: {done.stderr.strip()[-300:]}", file=sys.stderr)
    return None if done.returncode else json.loads(done.stdout)


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else "fails" if cell is None else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
