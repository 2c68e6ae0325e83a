"""The allocators' decisions and hook with no framework, and the warning that there is no GPU."""

import subprocess
import sys

import pytest
from conftest import ON_GPU

import um
from um import _hooks

MIB = 1 << 20


@pytest.mark.parametrize(
    ("size", "used", "free", "refusals", "calls"),
    [
        (1, 8, 6, 0, "allocate"),
        (4, 8, 6, 0, "give_back allocate"),
        (4, 14, 0, 0, "allocate"),
        (4, 40, 6, 0, "allocate"),
        (4, 40, 11, 0, "give_back allocate"),
        (4, 40, 6, 1, "allocate give_back allocate"),
        (4, 40, 0, 1, "allocate"),
    ],
)
def test_freed_blocks_go_back_before_the_host_is_used(size, used, free, refusals, calls):
    manager, made = um.Manager(16 * MIB, backend="sim"), []
    resident = manager.zeros(14 * MIB, "u1")
    resident.lease("overwrite").release()

    def allocate():
        made.append("allocate")
        return "memory" if made.count("allocate") > refusals else None

    memory = _hooks.allocate_after_reclaiming(
        manager,
        0,
        size * MIB,
        allocate=allocate,
        cached=lambda: (used * MIB, free * MIB),
        give_back=lambda: made.append("give_back"),
    )
    assert made == calls.split()
    assert (memory is None) == (calls.count("allocate") == refusals)


def test_an_interrupted_hook_gives_a_sound_pointer_and_keeps_the_interrupt():
    program = """if True:
        import ctypes, signal, um
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupted(size, ordinal):
            raise KeyboardInterrupt
        kind = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
        hook, given = kind(um._core.torch_hook(interrupted)), []
        try:
            given.extend(map(hook, [0], [0], [None]))
            while True:
                pass
        except KeyboardInterrupt:
            print(given)
    """
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"[None]\n"


@pytest.mark.parametrize("raised", ["TimeoutError(7)", "SystemExit(7)", "KeyboardInterrupt(7)"])
def test_what_any_signal_handler_raises_in_the_hook_reaches_the_program(raised):
    program = f"""if True:
        import ctypes, signal, um
        def handler(number, frame):
            raise {raised}
        signal.signal(signal.SIGTERM, handler)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        kind = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
        hook = kind(um._core.torch_hook(lambda size, ordinal: signal.raise_signal(signal.SIGTERM)))
        given = []
        try:
            given.extend(map(hook, [0, 0], [0, 0], [None, None]))
            for _ in range(1000):
                pass
        except BaseException as error:
            print(given, repr(error))
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == (f"[None, None] {raised}\n", "")


def test_falling_back_to_the_simulator_warns_once():
    program = "import um; [um.Manager('16MiB', backend=name) for name in ('sim', 'auto', 'auto')]"
    command = [sys.executable, "-W", "always", "-c", program]
    warned = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert warned.count("running on its simulator") == (0 if ON_GPU else 1)
