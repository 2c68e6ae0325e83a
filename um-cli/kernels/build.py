#!/usr/bin/env python3
"""Compiles the CUDA sources beside this file to kernels.ptx. It needs no GPU and no toolkit.

    pip install nvidia-cuda-nvrtc-cu12==12.1.105
    python um-cli/kernels/build.py [--check] [SOURCE ...]

Other sources are compiled to a kernels.ptx beside the first of them.

A driver loads only PTX that is no newer than itself, so NVRTC must be older than the oldest driver
that um supports (CUDA 12.2).
"""

import argparse
import ctypes
import sys
from importlib import metadata
from pathlib import Path

PACKAGE = "nvidia-cuda-nvrtc-cu12"
VERSION = "12.1.105"
HERE = Path(__file__).parent
SOURCES = ["words.cu", "rows.cu", "irregular.cu"]
OPTIONS = [b"--gpu-architecture=compute_60", b"--std=c++17"]


def load_nvrtc() -> ctypes.CDLL:
    try:
        package = metadata.distribution(PACKAGE)
    except metadata.PackageNotFoundError:
        package = None
    if package is None or package.version != VERSION:
        sys.exit(f"this needs: pip install {PACKAGE}=={VERSION}")
    folder = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    # NVRTC opens its built-ins by name, which finds them only if they are already loaded.
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_ptx(sources: list[Path]) -> str:
    nvrtc = load_nvrtc()
    source = "".join(f'#line 1 "{path.name}"\n{path.read_text()}' for path in sources)
    program = ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None
    ):
        sys.exit("NVRTC cannot create a program")
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    sys.stderr.write(output(nvrtc, program, "ProgramLog"))
    if failed:
        sys.exit("the kernels do not compile")
    return output(nvrtc, program, "PTX")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile the kernels to kernels.ptx.")
    parser.add_argument("--check", action="store_true", help="only check that it is up to date")
    parser.add_argument("sources", nargs="*", type=Path, default=[HERE / name for name in SOURCES])
    args = parser.parse_args()
    target = args.sources[0].with_name("kernels.ptx")
    if not args.check:
        target.write_text(compile_ptx(args.sources))
    elif target.read_text() != compile_ptx(args.sources):
        sys.exit(f"{target} is out of date: run {sys.argv[0]}")


if __name__ == "__main__":
    main()
