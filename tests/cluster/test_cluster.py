import hashlib
import importlib.util
import os
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest

from serving.launchers.ray import cache, launcher
from tests.cluster.nodes import ISOLATED, why_not_isolated
from tests.servers import refused


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("file", ["scenarios.py", *["outages.py"] * (os.environ.get("CHAOS") == "full")])
def test_on_two_nodes(tmp_path, file):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    if reason := why_not_isolated():
        pytest.skip(f"Ray is started only in a network namespace, and that is not allowed here: {reason}")
    inner = [
        sys.executable,
        "-m",
        "pytest",
        Path(__file__).with_name(file),
        "-x",
        "--basetemp",
        tmp_path / "inner",
    ]
    result = subprocess.run([*ISOLATED, *inner], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("failures", "tries", "refusal"),
    [
        (
            [ConnectionAbortedError("Starting Ray client server failed"), ConnectionAbortedError("Proxy")],
            3,
            None,
        ),
        ([ConnectionAbortedError("Traceback\nProxy failed")] * 4, 3, "ray://head: Proxy failed"),
        ([ConnectionError("connection timeout")], 1, "ray://head: connection timeout"),
    ],
)
def test_only_a_head_that_answers_is_tried_again(monkeypatch, failures, tries, refusal):
    ray = Mock(**{"init.side_effect": [*failures, None]})
    monkeypatch.setattr(launcher, "importlib", Mock(import_module=lambda _: ray))
    for process_wide in ("os", "logging"):
        monkeypatch.setattr(launcher, process_wide, Mock())
    with refused("load_failed", refusal) if refusal else nullcontext():
        launcher.RayLauncher("ray://head", {})
    assert ray.init.call_count == tries


def fetch(worker, path, content, sent=None):
    """Says whether it had to be sent."""
    if is_lacking := worker.lacks(path, len(content), hashlib.sha256(content).hexdigest()):
        sent = content if sent is None else sent
        for start in range(0, len(sent) or 1, 4):
            worker.receive(sent[start : start + 4])
    assert (worker.bundle / path).read_bytes() == content
    return is_lacking


def test_a_node_fetches_a_file_once_unless_it_is_damaged(tmp_path):
    first, second = cache.Cache(tmp_path), cache.Cache(tmp_path)
    assert [fetch(first, *each) for each in (("a/b", b"weights..."), ("empty", b""), ("c", b""))] == [1, 1, 0]
    assert not fetch(second, "renamed", b"weights...")
    (first.bundle / "a/b").chmod(0o644)
    (first.bundle / "a/b").write_bytes(b"rot")
    assert fetch(second, "again", b"weights...")
    with refused("digest_mismatch", '"code" did not arrive'):
        fetch(second, "code", b"as imported", sent=b"as ?mported")
    assert len([*(tmp_path / "blobs").iterdir()]) == 2


def test_a_node_forgets_dead_workers_and_files_that_none_has_used_for_a_week(tmp_path, monkeypatch):
    living = cache.Cache(tmp_path)
    fetch(living, "a", b"in use")
    killed = f"""if True:
        from pathlib import Path; from tests.cluster.test_cluster import cache, fetch; import os
        fetch(cache.Cache(Path({str(tmp_path)!r})), "a", b"left behind"); os._exit(0)"""
    subprocess.run([sys.executable, "-c", killed], check=True, cwd=Path(__file__).parents[2])
    cache.Cache(tmp_path).close()
    assert [*(tmp_path / "workers").iterdir()] == [living.bundle.parent]
    assert len([*(tmp_path / "blobs").iterdir()]) == 2
    later = time.time() + 8 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    cache.Cache(tmp_path).close()
    assert [each.read_bytes() for each in (tmp_path / "blobs").iterdir()] == [b"in use"]
