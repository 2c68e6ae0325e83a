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
