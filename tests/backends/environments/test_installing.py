"""What a failed build says, whichever release of uv reports it."""

import sys

import pytest
import uv

from backends.environments import installing
from backends.errors import BundleError


@pytest.mark.parametrize(
    "output",
    [
        "error: No solution\n  Because there is no such-package\n",
        "  \N{MULTIPLICATION SIGN} No solution\n  ╰─▶ Because there is no such-package\n",
    ],
    ids=["0.13", "0.9"],
)
def test_a_failed_build_gives_uvs_reason(tmp_path, monkeypatch, output):
    printed = f"Using Python 3\n{output}".encode()
    fake = tmp_path / "uv"
    fake.write_text(f"#!{sys.executable}\nimport os\nos.write(2, {printed!r})\nos._exit(1)\n")
    fake.chmod(0o755)
    monkeypatch.setattr(uv, "find_uv_bin", lambda: str(fake))
    with pytest.raises(BundleError, match=r"built: No solution Because there is no such-package \("):
        installing.install(tmp_path / "environment", ["such-package"], [], tmp_path, tmp_path / "cache")
