"""One `scst` command, twice: with an empty compilation cache, and with the one that it filled."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any


def main(case: dict[str, Any]) -> dict[str, Any]:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, *case["arguments"]],
                    cwd=folder,
                    env=os.environ | {"XDG_CACHE_HOME": cache},
                    stdout=subprocess.DEVNULL,
                    check=True,
                )
                seconds.append(time.perf_counter() - start)
    cold, warm = seconds
    return {"compile_seconds": max(0.0, cold - warm), "run_seconds": warm, "outcomes": []}


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
