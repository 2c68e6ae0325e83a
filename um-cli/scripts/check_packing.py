#!/usr/bin/env python3
"""Checks packing on real bf16 weights: k-means on the simulator, with a budget of 80%.

    python um-cli/scripts/check_packing.py target/debug/um

The result must be the same as with packing off, and later passes must copy nearly nothing. The
model is downloaded, which needs huggingface_hub.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib import import_module
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENSOR = "model.layers.0.mlp.up_proj.weight"
PASSES = 5


def kmeans(um: str, file: str, pack: str, passes: int) -> Any:
    command = [um, "run", "kmeans", "--backend", "sim", "--budget", "80%", "--json"]
    command += ["--data", file, "--tensor", TENSOR, "-k", "4", "--iters", str(passes)]
    return json.loads(subprocess.check_output(command, env={**os.environ, "UM_PACK": pack}))


def main() -> None:
    parser = argparse.ArgumentParser(description="Check packing on real bf16 weights.")
    parser.add_argument("um", help="the um command")
    um = parser.parse_args().um
    file = import_module("huggingface_hub").hf_hub_download(MODEL, "model.safetensors")

    plain, packed = (kmeans(um, file, pack, PASSES) for pack in ["off", "on"])
    if packed["result"] != plain["result"]:
        sys.exit(f"packed pages give {packed['result']}, and plain ones {plain['result']}")
    early = kmeans(um, file, "on", 2)["stats"]
    later = sum(packed["stats"][way] - early[way] for way in ["bytes_to_device", "bytes_to_host"])
    share = later / (PASSES - 2) / packed["data_bytes"]
    print(f"each pass after the second copies {share:.2%} of the data")
    if share > 0.01:
        sys.exit("that is too much")


if __name__ == "__main__":
    main()
