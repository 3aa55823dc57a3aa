"""One contender's process. It builds its workload, then times it whenever the harness asks."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

PROFILE = "profile"  # a request for the top kernels; any other is a number of runs to time


@dataclass(frozen=True)
class Workload:
    run: Callable[[int], Any]  # do the work this many times, and wait for it
    answer: Any = None  # numbers that all contenders must agree on
    facts: dict[str, Any] = field(default_factory=dict)


def repeated(call: Callable[[], Any], wait: Callable[[Any], Any] = lambda result: None) -> Callable[[int], Any]:
    """A Workload's `run`, for calls that may return before their work is done."""
    return lambda count: wait([call() for _ in range(count)][-1])


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print what they like
    module, name = sys.argv[1].split(":")
    build = getattr(importlib.import_module(f"train.bench.{module}"), name)
    from transformer.errors import UserError

    try:
        workload = build(**json.loads(sys.argv[2]))
    except UserError as error:
        print(json.dumps({"error": str(error)}), file=replies)
        return
    print(json.dumps({"answer": workload.answer, "facts": workload.facts}), file=replies)
    for line in sys.stdin:
        if line.strip() == PROFILE:
            from train.bench.kernels import top_kernels

            print(json.dumps(top_kernels(workload.run)), file=replies)
            continue
        start = time.perf_counter()
        workload.run(int(line))
        print((time.perf_counter() - start) / int(line), file=replies)


if __name__ == "__main__":
    main()
