"""How the framework benchmarks print their results."""

import gc
import time
import traceback
from collections.abc import Callable
from functools import partial

say = partial(print, flush=True)


def attempt(name: str, case: Callable[[], bool]) -> bool:
    start = time.perf_counter()
    try:
        right = case()
    except Exception:
        traceback.print_exc()
        right = False
    gc.collect()
    say(f"  [{name}: {'right' if right else 'FAILED'}, {time.perf_counter() - start:.1f} s in all]")
    return right


def against(value: float, target: float) -> str:
    return f"{value:.3f}x (target {target}: {'met' if value <= target else 'MISSED'})"
