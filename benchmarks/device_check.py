"""Check a new GPU: run the GPU tests and the examples, then time a sweep and a fit. It runs on a CPU too.

Usage: python benchmarks/device_check.py [STEP...]

The steps are those of STEPS, and each has a timeout. They download nothing, and need timm, pytest and hypothesis.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [f"tests/training/test_{name}.py" for name in ("gpu", "graphs", "devices")]
# The arguments to Python, and the timeout in seconds.
STEPS = {
    "tests": (["-m", "pytest", "-q", "-o", "addopts=", "--tb=short", *TESTS], 260),
    "examples": (["benchmarks/device_examples.py"], 300),
    "sweep": (["benchmarks/speed.py", "--quick"], 210),
    "fit": (["benchmarks/speed.py", "--only", "one fit, timm/resnet18", "--without", "skdd, compiled"], 300),
}


def run_step(arguments, timeout):
    """Run Python with `arguments`, and return whether it succeeded within `timeout` seconds."""
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    try:
        process = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": python_path}, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        print(f"Timed out after {timeout} s.")
        return False
    return process.returncode == 0


if __name__ == "__main__":
    results = []
    for name in sys.argv[1:] or STEPS:
        arguments, timeout = STEPS[name]
        start_time = time.perf_counter()
        results.append(run_step(arguments, timeout))
        print(
            f"{name}: {'passed' if results[-1] else 'FAILED'} in {time.perf_counter() - start_time:.0f} s", flush=True
        )
    sys.exit(not all(results))
