"""Compares the public API with its snapshot in `api/`, or with `--update` rewrites that.

It reads the pages of `cargo doc`, since only they show what is re-exported from internal crates.
"""

import dataclasses
import difflib
import enum
import html
import inspect
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import tenstow
from tenstow.capi import onnxruntime_pybind11_state

ROOT = Path(__file__).resolve().parent.parent
PAGES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "doc/tenstow"


def plain(markup: str) -> str:
    markup = re.sub(r'<summary class="hideme">.*?</summary>|ⓘ', "", markup.replace("<div", " <div"))
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())
    return text.replace("]pub", "] pub").replace("( ", "(").replace(", )", ")").removesuffix(",")


def rust() -> Iterator[str]:
    for link in sorted(set(re.findall(r'href="([\w/]*\w+\.\w+\.html)"', (PAGES / "all.html").read_text()))):
        page = (PAGES / link).read_text().partition('id="blanket-implementations"')[0]
        written, _, automatic = page.partition('id="synthetic-implementations"')
        inherent, *traits = re.split('id="(?:deref-methods|trait-implementations|foreign-impls|implementors)', written)
        members = re.findall(r'<h4 class="code-header">(.*?)</h4>', inherent, re.S)
        impls = re.findall(r'<h3 class="code-header">(.*?)</h3>', "".join(traits), re.S)
        impls += re.findall(r'<h3 class="code-header">((?:(?!</h3>).)*>(?:Send|Sync)</a> for.*?)</h3>', automatic)
        declaration = re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.S)[0]
        name = re.sub(r"\w+\.(\w+)\.html", r"\1", link).replace("/", "::")
        # Their methods are the `half` crate's.
        details = [] if name in ("f16", "bf16") else sorted(map(plain, members + impls))
        yield from (f"{name}: {line}" for line in [plain(declaration), *details])


def python() -> Iterator[str]:
    def signature(function: object) -> str:
        assert callable(function)
        annotated = inspect.signature(function)
        parameters = [parameter.replace(annotation=parameter.empty) for parameter in annotated.parameters.values()]
        return str(inspect.Signature(parameters))

    for name in tenstow.__all__:
        item = getattr(tenstow, name)
        if not isinstance(item, type):
            yield f"{name}{signature(item)}"
            continue
        yield f"class {name}({', '.join(base.__name__ for base in item.__bases__)})"
        if issubclass(item, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in item)
            continue
        fields = {field.name for field in dataclasses.fields(item)} if dataclasses.is_dataclass(item) else set()
        protocols = set() if fields else {"__init__", "__len__", "__array__", "__dlpack__", "__dlpack_device__"}
        for member in sorted(key for key in fields | set(vars(item)) if key in protocols or key[0] != "_"):
            value = getattr(item, member, None)
            yield f"{name}.{member}{signature(value) if callable(value) else ''}"
    yield from (f"capi.onnxruntime_pybind11_state.{name}" for name in dir(onnxruntime_pybind11_state) if name[0] != "_")


def command() -> Iterator[str]:
    def help_of(*words: str) -> str:
        return subprocess.check_output([sys.executable, "-m", "tenstow", *words, "-h"], text=True)

    for name in re.findall(r"^  (?!help)([a-z]+) ", help_of(), re.M):
        flags = re.findall(r"^ +((?:-\w, )?--[\w-]+(?: <\S+)?|[<\[]\w+[>\]])", help_of(name), re.M)
        yield from (f"{name} {flag}" for flag in sorted(flags))


def main() -> None:
    changes: list[str] = []
    for lister in (rust, python, command):
        path, lines = ROOT / f"api/{lister.__name__}.txt", [f"{line}\n" for line in lister()]
        if sys.argv[1:] == ["--update"]:
            path.write_text("".join(lines))
        changes += difflib.unified_diff(path.read_text().splitlines(True), lines, f"api/{path.name}", "now", n=0)
    if changes:
        sys.exit(f"{''.join(changes)}The public API has changed. If nothing breaks, run scripts/api --update.")


if __name__ == "__main__":
    main()
