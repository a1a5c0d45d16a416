"""Record this checkout's public surface as the released one: `python -m tests.release`."""

import sys
import tempfile
from pathlib import Path

from tests.release import surface

with tempfile.TemporaryDirectory() as folder:
    current = surface.read(Path(folder))
if broken := surface.breaks(surface.released(), current):
    sys.exit("\n".join(["Not recorded, because it breaks the last release:", *broken]))
surface.record(current)
print(f"Recorded in {surface.RELEASED}")
