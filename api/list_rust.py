"""The items of `um` and `um-lab`.

rustdoc's JSON gives only the name of an item that comes from another crate, so each re-export is
looked up in the internal crates. Paths are shortened, so that moving code changes no line.
"""

import os
import re
import subprocess
import sys

from places import PROGRAMS, ROOT, TARGET

PUBLIC = ["um", "um_lab"]
INTERNAL = ["um_core", "um_sim", "um_cuda"]
FROM_DEPENDENCIES = {"Pod", "Zeroable", "cudarc"}

PATH = re.compile(r"\b([a-z]\w*)(?:::[a-z_]\w*)*::([A-Z]\w*)")
OWN_PATH = re.compile(r"\bum\w*(?:::\w+)*")
# Auto traits that nobody relies on, or that the compiler alone can name.
UNPROMISED = re.compile(r"\b(Freeze|\w*Unpin|\w*UnwindSafe|StructuralPartialEq) for ")

# The first line of each top-level item, and the lines of its members.
Items = dict[str, list[str]]


def _items(crate: str) -> Items:
    command = [PROGRAMS / "um-api", TARGET / "doc" / f"{crate}.json"]
    listed = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if listed.returncode:
        sys.exit("api/Cargo.toml must name the public-api release that reads this rustdoc's JSON")
    items: Items = {}
    for line in listed.stdout.splitlines():
        if not line.startswith(" "):
            members, of_trait = items.setdefault(line, []), False
            continue
        if re.match(r" +(unsafe )?impl", line):
            of_trait = " for " in line
            if of_trait and not UNPROMISED.search(line):
                members.append(line)
        elif not (of_trait and " fn " in line):
            members.append(line)
    return items


def _path(head: str) -> list[str]:
    return OWN_PATH.findall(head)[0].split("::")


def _shorten(line: str, nameable: set[str]) -> str:
    def short(path: re.Match[str]) -> str:
        crate, name = path.groups()
        if crate in PUBLIC + INTERNAL:
            if name not in nameable:
                sys.exit(f"users cannot name {path[0]}, which is in: {line}")
            return name
        standard = crate in ("core", "alloc", "std")
        return name if standard and name not in nameable else f"{crate}::{name}"

    return re.sub(r"\bum\w*(?:::[a-z_]\w*)*::", "", PATH.sub(short, line))


def surface() -> list[str]:
    json = {
        "RUSTDOC": str(ROOT / "api" / "rustdoc"),
        "RUSTDOCFLAGS": "-Zunstable-options --output-format=json",
    }
    # With fewer packages, dependencies would have other features and be checked again.
    document = ["cargo", "doc", "-q", "--no-deps", "--workspace"]
    subprocess.run(document, cwd=ROOT, env=os.environ | json, check=True)
    internal = [item for crate in INTERNAL for item in _items(crate).items()]

    exported: Items = {}
    for crate in PUBLIC:
        for head, members in _items(crate).items():
            path = _path(head)
            # um-lab's re-exports are listed in full under um.
            if not head.startswith("pub use") or path[-1] in FROM_DEPENDENCIES or crate != "um":
                exported["::".join(path)] = [head, *members]
                continue
            found = [(h, m) for h, m in internal if _path(h)[1:2] == path[-1:]]
            if not found:
                sys.exit(f"no internal crate has {head}")
            for inner, members in found:
                exported["::".join(path + _path(inner)[2:])] = [inner, *members]

    # Sealed traits are meant to have no name outside.
    nameable = {path.split("::")[-1] for path in exported} | {"Sealed"}
    lines = []
    for name, item in sorted(exported.items()):
        head, *rest = [_shorten(line, nameable) for line in item]
        lines += [f"{name} = {head}", *sorted(set(rest))]
    return lines
