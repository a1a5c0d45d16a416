"""Packages that a test installs into a folder of its own, for processes that get it as PYTHONPATH."""

import subprocess
import sys
from pathlib import Path

CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"

# PyPI's torchvision cannot load its compiled operators beside a CPU-only torch, and then fails to import.
# Classifiers and processors use none of them, so the test's own copy only declares them.
DECLARED = """
for name in () if _has_ops() else ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
"""


def python(*arguments, **more):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **more)
    assert result.returncode == 0, result.stderr
    return result.stdout


def with_torchvision(folder, *others):
    """Installs torchvision and the other packages into the folder, and gives it."""
    pins = ["--constraint", CONSTRAINTS, "torchvision", *others]
    python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *pins)
    with (folder / "torchvision/extension.py").open("a") as file:
        file.write(DECLARED)
    return folder
