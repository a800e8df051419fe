"""Runs the benchmarks named, or all of them. README.md has the method and the figures."""

import subprocess
import sys

NAMES = [
    "histogram",
    "training",
    "step",
    "measurement",
    "depth",
    "pytorch.training",
    "pytorch.parts",
    "pytorch.sweep",
    "pytorch.gpu",
    "short_fits",
    "logs",
    "memory",
    "dashboard",
    "reading",
    "diagnosis",
    "leaps",
    "reports",
]

if unknown := sorted(set(sys.argv[1:]) - set(NAMES)):
    sys.exit(f"There is no benchmark {unknown[0]!r}. Choose from: {' '.join(NAMES)}")
for name in sys.argv[1:] or NAMES:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
