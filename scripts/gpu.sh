#!/usr/bin/env bash
# Runs the bundle (see scripts/bundle.sh) on a machine with an NVIDIA GPU. It allocates no managed
# memory and changes no setting of the card. Logs and results go to $OUT (default: bundle/out).
#
#     scripts/gpu.sh [STAGE...]     (default: every stage but beyond-card)
#
# A stage that fails does not stop the others. The Python stages need NumPy; `pytest` and
# `frameworks` also need PyTorch, CuPy, transformers and accelerate.
set -uo pipefail
cd "$(dirname "$0")/.."
export UM_NO_MANAGED=1 UM_TEST_GPU=1 PYTHONUNBUFFERED=1
out=${OUT:-bundle/out}
mkdir -p "$out"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
um=bundle/um
# Packages that are installed read-only may have no compiled files.
export PYTHONPYCACHEPREFIX=${PYTHONPYCACHEPREFIX:-$scratch/pycache}
unset PYTHONDONTWRITEBYTECODE

stage_doctor() { $um doctor && $um doctor --check cuda; }

stage_conformance() { bundle/conformance --quiet gpu::; }

stage_exec-results() { python3 benches/exec.py $um results; }

stage_exec-exact() { python3 benches/exec.py $um exact; }

# The recordings are for `um replay`, whose times are compared with these.
stage_exec-times() {
  # shellcheck disable=SC2086
  python3 benches/exec.py $um times --out "$scratch" ${EXEC_FLAGS:-}
  local status=$?
  (cd "$scratch" && tar -cz ./*.umtrace) >"$out/exec-recordings.tar.gz" && return $status
}

stage_codec() { bundle/pack_kernels --ignored --nocapture; }

stage_conformance-packed() { UM_TORTURE_SECONDS=${UM_TORTURE_SECONDS:-15} bundle/conformance --quiet gpu_packed::; }

stage_packed() {
  $um bench --backend cuda --json >"$out/packed.json" \
    --only "${PACKED_CASES:-bf16-1.25,bf16-2,bf16-write-2,bf16-4,fp32-2,fp16-2,random-1.25,bf16-fits}"
}

# Leases with every feature on, and then a third as long under `um exec`.
stage_torture() {
  local seconds=${UM_TORTURE_SECONDS:-180} seed=${UM_TORTURE_SEED:-1} failed=0 flags
  UM_TORTURE_SECONDS=$seconds bundle/conformance --nocapture gpu_packed::torture || failed=1
  cc -O2 -Itests/standin/include tests/exec/torture/*.c -o "$scratch/torture" -ldl -lpthread || return
  for flags in "--pack on" "--pack off" "--pack on --host-limit 192MiB" "--pack on --policy lru"; do
    # shellcheck disable=SC2086
    $um exec --budget 128MiB $flags -- "$scratch/torture" --budget-kib 131072 --seconds $((seconds / 12 + 1)) \
      --seed $((seed++)) --threads $((1 + seed % 2)) --ptx tests/conformance/harness/kernels.ptx || failed=1
  done
  return $failed
}

# The cases that `packed` leaves.
stage_bench() {
  local cases=({read,kmeans,write,one-kernel}-1.25 {read,write}-2 gather-{uniform,zipf,scattered,sorted}
    file-{registered,ring} read-4 fits lease alloc small-buffers)
  $um bench --backend cuda --json --only "$(IFS=, && echo "${cases[*]}")" >"$out/bench.json"
}

# SPILL_DIR must be on a disk with 4 GiB free.
stage_spill() { python3 benches/spill.py $um "${SPILL_DIR:-$scratch}" --backend cuda --budget "${SPILL_BUDGET:-512MiB}" --host-limit "${SPILL_LIMIT:-512MiB}" --passes 3; }

stage_beyond-card() { $um bench --backend cuda --only beyond-card --warm-up 3 ${BEYOND_SIZE:+--size "$BEYOND_SIZE"}; }

stage_irregular() { python3 um-cli/scripts/irregular.py $um; }

# Passes of two million random rows: gathered in the order picked, and then summed all in place.
stage_gather() {
  local run="$um run gather --backend cuda --size 16GiB --budget 8GiB --zipf 0 --rows 12000000 --batch 2000000 --json"
  $run --copy && $run --access in-place
}

stage_numpy() { python3 um-cli/scripts/check_numpy.py $um bundle/words.safetensors --backend cuda; }

# Two runs with their recordings, for `um replay` on another machine.
stage_record() {
  $um run sweep --backend cuda --size 10GiB --budget 8GiB --passes 20 --record "$scratch/sweep.umtrace" \
    --json >"$scratch/sweep.json" &&
    $um run kmeans --backend cuda --size 10GiB --budget 8GiB -k 96 --iters 20 --record "$scratch/kmeans.umtrace" \
      --json >"$scratch/kmeans.json" &&
    tar -czf "$out/recordings.tar.gz" -C "$scratch" {sweep,kmeans}.{umtrace,json}
}

stage_sanitizer() {
  local rows=$scratch/rows.npy queries=$scratch/queries.npy workload
  python3 -c "import numpy as n; r = n.random.rand(100000, 131).astype('f4'); n.save('$rows', r); n.save('$queries', r[:9])" || return
  for workload in "sweep --size 64MiB --passes 2 --write" "kmeans --size 64MiB -k 40 --iters 2" \
    "gather --size 64MiB --rows 10000 --zipf 1" "matmul --n 2048" "bfs --size 64MiB" \
    "stencil --size 64MiB" "knn --data $rows --queries $queries -k 5"; do
    echo "$workload"
    # shellcheck disable=SC2086
    compute-sanitizer --error-exitcode 1 $um run $workload --backend cuda --budget 50% --json | grep -v '^{' || return
  done
}

# A CUDA 12 build of cudarc does not look for the versioned name of CUDA 13's cuBLAS.
stage_cublas() {
  local library
  library=$(find /usr/local/cuda/ $(python3 -c 'import site; print(*site.getsitepackages())') \
    -name 'libcublas.so.1[23]' -print -quit 2>/dev/null)
  ln -sf "$library" "$scratch/libcublas.so"
  LD_LIBRARY_PATH=$scratch:$(dirname "$library"):${LD_LIBRARY_PATH:-} bundle/cublas 1GiB
}

with_wheel() {
  [ -d "$scratch/site" ] || python3 -m pip install -q --no-index --no-deps --target "$scratch/site" bundle/*.whl || return
  PYTHONPATH=$scratch/site "$@"
}

stage_pytest() { with_wheel python3 -m pytest -q -p no:cacheprovider --tb=short; }

# Runs the tests in one file that match a pattern, and prints each result as it comes.
chosen_tests() {
  OMP_NUM_THREADS=2 with_wheel timeout 90 python3 -m pytest -v -p no:cacheprovider --tb=short --no-header \
    "um-py/tests/test_$1.py" -k "$2" 2>&1 | sed -u "s/^/$1: /"
}

# What the simulator cannot show of um.torch and the allocators. `pytest` runs these and the rest.
stage_models() {
  local job failed=0 jobs=()
  with_wheel true || return
  chosen_tests gpu "recorded or given_back or empties or host_limit or covers" &
  jobs+=($!)
  chosen_tests model_uses "(recurrent and not inference_mode) or record_stream or by_hand" &
  jobs+=($!)
  chosen_tests chosen_rows "(asks and enable_grad) or grouped_mm" &
  jobs+=($!)
  for job in "${jobs[@]}"; do wait "$job" || failed=1; done
  return $failed
}

# shellcheck disable=SC2086
stage_frameworks() { with_wheel python3 benches/frameworks.py ${FRAMEWORK_FLAGS:-}; }

[ $# -gt 0 ] || set -- doctor exec-results exec-exact exec-times codec conformance conformance-packed packed torture bench spill irregular gather numpy record sanitizer cublas pytest frameworks
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | tee -a "$out/log"
failed=0
for stage in "$@"; do
  started=$SECONDS
  "stage_$stage" 2>&1 | tee -a "$out/log"
  status=$?
  echo "== $stage: exit $status after $((SECONDS - started)) s" | tee -a "$out/log"
  [ $status = 0 ] || failed=1
done
exit $failed
