"""Holds the table of the library in front of the driver against the driver's own headers."""

import re
from importlib import metadata
from pathlib import Path

import pytest

TABLE = (Path(__file__).parents[2] / "um-shim/src/calls/table.rs").read_text()
ROWS = re.findall(r"^    (cu\w+) (\d+) (cu\w+)(?: / (cu\w+))?\((.*?)\)\s+=>", TABLE, re.M | re.S)
PASSED_ON = set(re.findall(r"`(cu\w+)`", TABLE[TABLE.index("passed on") : TABLE.index("\nuse ")]))


def header(name):
    try:
        files = metadata.files("nvidia-cuda-runtime")
    except metadata.PackageNotFoundError:
        pytest.skip("the package nvidia-cuda-runtime is not installed")
    path = next(file for file in files if file.name == name)
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", path.read_text(encoding="utf-8"), flags=re.S)


def prototypes():
    return dict(re.findall(r"CUresult\s+CUDAAPI\s+(\w+)\s*\((.*?)\)\s*;", header("cuda.h"), re.S))


def base(symbol):
    return re.sub(r"(_v\d)?(_pt..)?$", "", symbol)


def types_with_addresses():
    """`CUdeviceptr`, and every structure or alias that leads to one or to an untyped pointer."""
    text = header("cuda.h")
    definitions = re.findall(
        r"^typedef (?:struct|union)[^;{]*\{(.*?)^\} *(\w+);", text, re.M | re.S
    )
    definitions += re.findall(r"^typedef (\w+) (\w+);", text, re.M)
    known = {"CUdeviceptr"}
    while True:
        more = {name for body, name in definitions if names_address(body, known)} - known
        if not more:
            return known
        known |= more


def names_address(text, types):
    return bool(re.search(r"void\s*\*", text)) or not types.isdisjoint(re.findall(r"\w+", text))


def test_every_call_with_an_address_is_in_the_table():
    types = types_with_addresses()
    assert {"CUDA_MEMCPY3D", "CUDA_RESOURCE_DESC", "CUgraphNodeParams"} <= types
    calls = {base(name) for name, given in prototypes().items() if names_address(given, types)}
    handled = {row[0] for row in ROWS}
    assert len(calls) > 150
    assert sorted(calls - handled - PASSED_ON) == []
    assert sorted(handled & PASSED_ON) == []


def test_each_handled_call_has_all_of_its_forms():
    typedefs = re.findall(r"PFN_(cu\w+?)_v(\d{4,})(_pt..)?\)\((.*?)\);", header("cudaTypedefs.h"))
    assert len(ROWS) > 100
    for name in {row[0] for row in ROWS}:
        rows = {int(row[1]): row for row in ROWS if row[0] == name}
        forms = [
            form
            for form in typedefs
            if form[0] == name and not re.search(r"ptr_v1|unsigned int \*?(byte|free)", form[3])
        ]
        for _, version, per_thread, parameters in forms:
            since = max((since for since in rows if since <= int(version)), default=None)
            if since is None and int(version) < 3020:
                continue
            assert since is not None, (name, version)
            assert per_thread or since == int(version), (name, version)
            assert not per_thread or rows[since][3].endswith(per_thread), (name, version)
            assert rows[since][4].count(":") == parameters.count(",") + 1, (name, version)
