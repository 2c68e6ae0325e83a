"""The `um` command of the wheel."""

import signal
import sys

from um import _core


def main() -> int:
    # Python's own handling of these would keep Ctrl-C from the command, and reach the program.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _core.command(["um", *sys.argv[1:]])
