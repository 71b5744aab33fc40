"""The file and shell tools on small and on very large inputs, in the real sandbox."""

import asyncio
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.isolation import create_isolated_environment
from tests.tools.harness import open_harness

CASES = {
    "Bash, true": ("Bash", {"command": "true"}),
    "Read, small file": ("Read", {"file_path": "small"}),
    "Write, small file": ("Write", {"file_path": "new", "content": "x"}),
    "Read, start of 50 MB": ("Read", {"file_path": "ignored/huge"}),
    "Read, end of 50 MB": ("Read", {"file_path": "ignored/huge", "offset": 999_000}),
    "Grep, 50,000 files, no match": ("Grep", {"pattern": "absent"}),
    "Grep, 50,000 files, all match": ("Grep", {"pattern": "line"}),
    "Glob, 50,000 files, all match": ("Glob", {"pattern": "**/*.py"}),
    "Bash, 100 MB of output": ("Bash", {"command": "cat ignored/huge ignored/huge"}),
}
PREPARE = """
mkdir ignored; yes $(printf '%049d' 0) | head -c 50000000 > ignored/huge
for d in $(seq 500); do mkdir d$d; for f in $(seq 100); do echo "line $f" > d$d/f$f.py; done; done
"""


async def time_tool_call(harness, tool, arguments):
    start = time.perf_counter()
    size = len((await harness.call(tool, **arguments)).encode())
    return (time.perf_counter() - start) * 1000, size


async def main():
    with tempfile.TemporaryDirectory() as scratch:
        environment = create_isolated_environment(Path(scratch, "user"))
        os.environ.clear()
        os.environ.update(environment)
        async with open_harness(
            Path(scratch), {"small": "a\n" * 100}, deny=["Read(*.pem)", "Bash(git push:*)"]
        ) as harness:
            await harness.run_shell(PREPARE)
            for name, case in CASES.items():
                times, sizes = zip(*[await time_tool_call(harness, *case) for _ in range(5)], strict=True)
                print(f"{name:32} {statistics.median(times):7.1f} ms (median of 5) {sizes[0]:6} bytes")
    print("Peak resident size (KiB on Linux):", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


if __name__ == "__main__":
    asyncio.run(main())
