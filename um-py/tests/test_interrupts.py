"""Ctrl-C, exit, and memory that runs out."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import um


@contextlib.contextmanager
def interrupted_after(seconds):
    """The block must not end by itself first."""
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("shape", [(48 << 20,), (2, 24 << 20)])
def test_an_interrupted_assignment_leaves_old_or_new_items(shape):
    array = um.Manager("16MiB", backend="sim").zeros(shape, "u1")
    for delay in (0.001, 0.005, 0.02):
        array[:] = 1
        with interrupted_after(delay):
            while True:
                array[:] = 2
        assert array.numpy().all()


def test_a_long_assignment_that_conflicts_changes_nothing():
    array = um.Manager("16MiB", backend="sim").zeros(20 << 20, "u1")
    with array[-1:].read(), pytest.raises(um.ConflictError):
        array[:] = 1
    assert not array.numpy().any()


def test_the_call_after_an_interrupted_one_finds_nothing_left_open():
    array = um.Manager("16MiB", backend="sim", page_size="4KiB").zeros(128 << 20, "u1")
    array[:3] = [1, 2, 3]
    for delay in (0.001, 0.06):
        with interrupted_after(delay):
            while True:
                array.write().release()
        with array[:3].write() as view:
            assert view.tolist() == [1, 2, 3]


def test_an_interrupted_replay_stops_calling_its_policy():
    calls, may_go_on = [], threading.Event()

    class Stuck(um.Policy):
        def insert(self, page):
            calls.append(page)
            may_go_on.wait(60)

        def remove(self, page):
            pass

        def victim(self, evictable):
            return calls[0]

    with interrupted_after(0.1):
        um.replay(range(1000), Stuck, 10)
    may_go_on.set()
    time.sleep(0.2)
    assert len(calls) <= 1


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_python_exits_cleanly_while_daemon_threads_use_a_manager():
    program = """
import threading, time, um
array = um.Manager("16MiB", backend="sim").zeros((4, 1 << 18), "u1")
def work(row):
    while True:
        row.lease("write").release()
        row.read().release()
for n in range(4):
    threading.Thread(target=work, args=[array[n]], daemon=True).start()
time.sleep(0.05)
"""
    assert [(ran.returncode, ran.stderr) for ran in map(run, [program] * 3)] == [(0, "")] * 3


# Writes a 7, and leaves a call running whose view is of the whole array.
INTERRUPTED = """
import signal, numpy as np, um
path = {path!r}
manager = um.Manager("16MiB", backend="sim", page_size="4KiB")
array = manager.create(path, 256 << 20, "u1")
array[:1] = 7
signal.signal(signal.SIGALRM, signal.default_int_handler)
def read_until_interrupted():
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    while True:
        array.read().release()
"""


def test_deleting_after_an_interrupted_call_completes_the_file(tmp_path):
    program = """
try:
    read_until_interrupted()
except KeyboardInterrupt:
    pass
del array
print(np.fromfile(path, "u1", 1)[0])
"""
    ran = run(INTERRUPTED.format(path=str(tmp_path / "result")) + program)
    assert (ran.stdout, ran.stderr) == ("7\n", "")


def test_deleting_a_manager_after_an_interrupted_call_ends_its_recording(tmp_path):
    path = tmp_path / "run.umtrace"
    manager = um.Manager("16MiB", backend="sim", page_size="4KiB", record=path)
    array = manager.zeros(256 << 20, "u1")
    with interrupted_after(0.01):
        while True:
            array.write().release()
    del array, manager
    gc.collect()
    at_once = path.read_bytes()
    um.Manager("16MiB", backend="sim").synchronize()
    assert at_once == path.read_bytes()


def test_an_interrupt_that_ends_the_program_loses_no_write_to_a_file(tmp_path):
    ran = run(INTERRUPTED.format(path=str(tmp_path / "result")) + "read_until_interrupted()")
    assert ran.stderr.endswith("KeyboardInterrupt\n")
    assert np.fromfile(tmp_path / "result", "u1", 1)[0] == 7


def test_an_answer_past_the_memory_limit_is_a_memory_error():
    program = """
import resource, um
array = um.Manager("16MiB", backend="sim", page_size=4096).zeros(1 << 42, "u1")
resource.setrlimit(resource.RLIMIT_DATA, (1 << 29, 1 << 29))
try:
    array.residency()
except MemoryError as error:
    print(error)
"""
    assert "`ulimit -d` allows 512 MiB" in run(program).stdout


def test_a_view_is_a_mask_and_an_initial_value(sim):
    with sim.array([True, False, True]).read() as mask, sim.array(5).read() as five:
        assert np.sum(np.arange(3), where=mask) == 2
        assert np.add.reduce(np.arange(3), where=mask, initial=five) == 7
