#!/usr/bin/env bash
# Uses um as other people's crates do: by a git URL, from outside the checkout.
#
# One crate runs an example on the simulator. Others are checked beside a crate that picks cudarc's
# CUDA version and link mode. The URL is that of a snapshot, so uncommitted changes count.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
# As in the workspace, so that its compiled dependencies are reused.
export CARGO_PROFILE_DEV_DEBUG=false
crate=$(mktemp -d)
trap 'rm -rf "$crate"' EXIT

# A fixed path, author and date give the same files the same commit, which cargo need not rebuild.
snapshot=$CARGO_TARGET_DIR/outside/um.git
rm -rf "$snapshot"
git init -q --bare "$snapshot"
(
    cd "$root"
    export GIT_DIR=$snapshot GIT_WORK_TREE=$root
    export GIT_AUTHOR_DATE=2000-01-01T00:00Z GIT_COMMITTER_DATE=2000-01-01T00:00Z
    git add -A
    git update-ref HEAD "$(git -c user.name=um -c user.email=um commit-tree -m snapshot "$(git write-tree)")"
)

cd "$crate"
mkdir -p src neighbour/src
touch neighbour/src/lib.rs

# package NAME DEPENDENCY...
package() {
    printf '[package]\nname = "%s"\nversion = "0.0.0"\nedition = "2024"\n\n[dependencies]\n' "$1"
    printf '%s\n' "${@:2}"
}

echo "== runs on sim"
package outside "um-rs = { git = \"file://$snapshot\" }" >Cargo.toml
cp "$root/Cargo.lock" .
cp "$root/examples/chunks.rs" src/main.rs
cargo run -q

# The neighbour's slices and streams must be the very types that um's leases stand in for.
cat >src/main.rs <<'RUST'
use um::cuda::IntoCuda;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let manager = um::Builder::new().build()?;
    let theirs = neighbour::driver::CudaContext::new(0)?.default_stream();
    let buffer = manager.alloc::<f32>(4)?;
    let lease = buffer.lease(.., &um::cuda::wrap_stream(&manager, &theirs)?)?.into_cuda()?;
    println!("{:?}", theirs.clone_dtoh(&lease)?);
    Ok(())
}
RUST
echo 'pub use cudarc::driver;' >neighbour/src/lib.rs
package outside 'neighbour = { path = "neighbour" }' \
    "um-rs = { git = \"file://$snapshot\", default-features = false }" >Cargo.toml

for choice in "cuda-12080 dynamic-linking" "cuda-13040 dynamic-linking" "cuda-13000 dynamic-loading"; do
    read -r version mode <<<"$choice"
    echo "== builds beside $version and $mode"
    features="[\"std\", \"driver\", \"$version\", \"$mode\"]"
    package neighbour "cudarc = { version = \"0.19\", default-features = false, features = $features }" \
        >neighbour/Cargo.toml
    cargo check -q
done
