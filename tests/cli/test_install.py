"""What installing from the repository relies on. `scripts/install-check` does the installing."""

import json
import subprocess

from conftest import ROOT


def test_the_command_is_the_only_binary_that_cargo_install_finds():
    """With a second one, `cargo install --git URL` asks for a package's name. It skips hidden folders."""
    listed = subprocess.check_output(["git", "ls-files", "*Cargo.toml", ":!.*", ":!*/.*"], cwd=ROOT, text=True)
    binaries = set()
    for manifest in listed.splitlines():
        command = ["cargo", "metadata", "--no-deps", "--format-version=1", "--manifest-path", manifest]
        for package in json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]:
            binaries |= {target["name"] for target in package["targets"] if "bin" in target["kind"]}
    assert binaries == {"tenstow"}
