"""What installing from the repository relies on. `scripts/install-check` does the installing."""

import json
import os
import subprocess

from conftest import ROOT


def test_the_command_is_the_only_binary_that_cargo_install_finds():
    """With a second one, `cargo install --git URL` asks for a package's name."""
    binaries = set()
    for folder, inner, files in os.walk(ROOT):
        # Cargo's own search skips these.
        inner[:] = [name for name in inner if not name.startswith(".") and name != "target"]
        if "Cargo.toml" in files:
            metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=folder)
            for package in json.loads(metadata)["packages"]:
                binaries |= {target["name"] for target in package["targets"] if "bin" in target["kind"]}
    assert binaries == {"tenstow"}
