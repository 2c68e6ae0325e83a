import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


def test_the_quickstart():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "quickstart.py"], text=True)
    assert printed == f"{2 << 24} True\n"


def test_the_readme_shows_the_quickstart():
    code = (EXAMPLES / "quickstart.py").read_text().split('"""\n\n')[1]
    assert f"```python\n{code}```" in (EXAMPLES.parents[1] / "README.md").read_text()


def test_two_ranks_share_a_dataset(tmp_path):
    pytest.importorskip("torch")
    table = np.random.default_rng(0).random((600_001, 8), np.float32)
    np.save(tmp_path / "table.npy", table)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [*torchrun, EXAMPLES / "sharded.py", tmp_path / "table.npy", "8MiB"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), table.mean(0, np.float64), rtol=1e-12)


def run(example, *arguments):
    pytest.importorskip("torch")
    return subprocess.check_output([sys.executable, EXAMPLES / example, *arguments], text=True)


def test_a_graph_network_learns_from_gathered_shards():
    assert float(run("graph_features.py").split()[1]) > 0.9


def test_the_search_of_a_parquet_column(tmp_path):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    vectors = np.random.default_rng(0).standard_normal((50_000, 32), np.float32)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32)
    parquet.write_table(pa.table({"id": range(50_000), "emb": column}), tmp_path / "a.parquet")
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = np.argsort(-units[[7, 49_999]] @ units.T)[:, :5]
    printed = run("parquet_search.py", tmp_path / "a.parquet", "emb", "7", "49999")
    assert printed.split() == [str(row) for row in expected.ravel()]
