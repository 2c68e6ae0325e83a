#!/usr/bin/env bash
# Builds into bundle/ what scripts/gpu.sh runs on a GPU machine that has no Rust and no network.
#
#     scripts/bundle.sh [um] [cudarc] [tests] [codec] [cublas] [wheel] [embeddings]     (default: all)
#
# `wheel` needs maturin, and `embeddings` NumPy and huggingface_hub.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p bundle
[ $# -gt 0 ] || set -- um cudarc tests codec cublas wheel embeddings

# Runs a cargo command, and strips the executable that it made last into the bundle.
build() {
  local name=$1
  shift
  local made
  made=$(cargo "$@" --release --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | tail -n 1)
  strip -o "bundle/$name" "$made"
}

for part in "$@"; do
  case $part in
    um) build um build -p um-cli ;;
    cudarc) build cudarc_program build -p um-rs --example cudarc_program ;;
    tests) build conformance test --no-run -p um-rs --test conformance ;;
    codec) build pack_kernels test --no-run -p um-rs --test pack_kernels ;;
    cublas) build cublas build -p um-rs --example cublas ;;
    wheel) rm -f bundle/*.whl && maturin build --release --out bundle ;;
    embeddings) python3 um-cli/scripts/check_numpy.py bundle/um --extract bundle/words.safetensors ;;
    *) echo "unknown part $part" >&2 && exit 2 ;;
  esac
done
du -sh bundle
