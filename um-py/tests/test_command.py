"""The `um` command that the wheel installs."""

import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

UM = Path(sysconfig.get_path("scripts"), "um")
pytestmark = pytest.mark.skipif(not UM.exists(), reason="the package was not installed by pip")


def test_a_program_runs_with_its_own_arguments_and_status():
    script = 'printf "[%s]" "$@"; exit 3'
    done = subprocess.run(
        [UM, "exec", "--", "sh", "-c", script, "sh", "a b", b"\xff"], capture_output=True
    )
    assert (done.returncode, done.stdout) == (3, b"[a b][\xff]")


@pytest.mark.parametrize("name", ["INT", "PIPE", "XFSZ"])
def test_pythons_signal_settings_do_not_reach_the_program(name, tmp_path):
    done = subprocess.run(
        [UM, "exec", "--", "sh", "-c", f"kill -{name} $$"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.returncode == -signal.Signals[f"SIG{name}"]
