"""Time rivals side by side for the benchmarks."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch


def race(rivals: Mapping[Any, Callable[[], object]], rounds: int = 3) -> dict[Any, float]:
    """Return each rival's least time in seconds. They take turns, so a busy spell hits them alike.

    The first round doubles as the warm-up, unless it is the only one.
    """
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, call in rivals.items():
            start = time.perf_counter()
            call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            best[name] = min(best[name], time.perf_counter() - start)
    return best
