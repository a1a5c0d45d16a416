"""Hypothesis, on the archive reader, the frame codec and the verdicts."""

import asyncio
import io
import socket
import tempfile
import threading
from pathlib import Path

import hypothesis
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.errors import BundleError
from backends.messages import Call, Item
from backends.runtimes.onnx import graph
from serving.pool.channel import Channel, ProtocolError
from serving.revisions import Plan, Revision
from serving.rollout import agreement, verdicts
from serving.worker.protocol import Batch, frame
from storage.bundle import stage
from storage.errors import InvalidBundle, TooLarge
from storage.staging import Limits, Staging
from tests import bundles

NAMES = st.lists(
    st.sampled_from(["a", "b.py", "é", "..", ".", "", "c d", "\\", "C:"]), min_size=1, max_size=3
)
FILES = st.dictionaries(NAMES.map("/".join), st.binary(max_size=600), min_size=1, max_size=4)
PACKERS = {
    "tar": bundles.tar,
    "zip": bundles.zipped,
    **{kind: lambda files, kind=kind: bundles.tar(files, f"w:{kind}") for kind in ("gz", "bz2", "xz")},
}
CALLS = st.builds(
    Call, st.integers(0, 2**63), st.text(), st.builds(Item, st.binary(), st.booleans()), st.binary()
)
BATCHES = st.builds(Batch, st.lists(CALLS), st.none(), st.lists(st.integers(0, 99)))


def check_onnx(tree, files, declared):
    """One changed byte can make an archive open as an ONNX file does. An import has its runtime look."""
    if "model.onnx" in files:
        graph.scan(tree / "model.onnx")
    return declared


def read(content):
    """The files' contents, or None if the archive is refused. Nothing may be written outside staging."""
    with tempfile.TemporaryDirectory() as outer:
        (folder := Path(outer) / "a/b/staging").mkdir(parents=True)
        try:
            staged = stage(io.BytesIO(content), "m.tar", Staging(folder, Limits(1 << 20, 50)), check_onnx)
            return {each.path: (staged.tree / each.path).read_bytes() for each in staged.files}
        except (InvalidBundle, TooLarge, BundleError):
            return None
        finally:
            assert all(
                each.is_relative_to(folder) or folder.is_relative_to(each) for each in Path(outer).rglob("*")
            )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Duplicate name")
@settings(deadline=None)
@given(
    st.dictionaries(st.text("abé ", min_size=1, max_size=3), st.binary(), min_size=1),
    st.sampled_from(["", "./", "top/"]),
)
def test_every_packing_gives_the_same_files(files, prefix):
    hypothesis.assume(not any(b"git-lfs" in each for each in files.values()))  # Those are refused.
    packed = {prefix + name: content for name, content in files.items()}
    assert [read(pack(packed)) for pack in PACKERS.values()] == [files] * len(PACKERS)


@pytest.mark.slow
def test_an_archive_that_is_cut_or_changed_is_refused_or_unharmed(scale, seed):
    @hypothesis.seed(seed)
    @settings(deadline=None, max_examples=scale(300, 5000))
    @given(FILES.filter(lambda files: "" not in files), st.sampled_from([*PACKERS]), st.data())
    def check(files, kind, data):
        content = PACKERS[kind](files)
        whole, at = read(content), data.draw(st.integers(0, len(content) - 1))
        assert read(content[:at]) in (None, whole)
        changed = read(
            content[:at] + bytes([content[at] ^ data.draw(st.integers(1, 255))]) + content[at + 1 :]
        )
        if kind in ("gz", "bz2", "xz"):  # The others have no checksum over everything.
            assert changed in (None, whole)

    check()


def through_a_channel(content, pieces, end=EOFError):
    """The batches that arrive when these bytes are sent in pieces of that size."""
    ours, theirs = socket.socketpair()

    def send():
        with theirs:
            for start in range(0, len(content), pieces):
                theirs.sendall(content[start : start + pieces])

    async def receive_all():
        channel, received = Channel(ours), []
        try:
            while True:
                received.append(await channel.receive(Batch))
        except end:
            return received
        finally:
            channel.detach()

    sender = threading.Thread(target=send)
    sender.start()
    try:
        return asyncio.run(receive_all())
    finally:
        sender.join()
        ours.close()


@settings(deadline=None)
@given(st.lists(BATCHES, max_size=4), st.integers(20, 500), st.data())
def test_frames_arrive_whole_or_not_at_all(batches, pieces, data):
    frames = [*map(frame, batches)]
    cut = data.draw(st.integers(0, sum(map(len, frames))))
    whole = sum(len(b"".join(frames[: count + 1])) <= cut for count in range(len(frames)))
    assert through_a_channel(b"".join(frames)[:cut], pieces) == batches[:whole]


@settings(deadline=None)
@given(st.binary(max_size=40), st.booleans())
def test_noise_ends_the_conversation_and_nothing_else(noise, sized):
    received = through_a_channel(len(noise).to_bytes(4) * sized + noise, 64, end=(EOFError, ProtocolError))
    assert all(isinstance(each, Batch) for each in received)


@given(
    st.sampled_from(["canary", "shadow", "probation"]),
    st.lists(st.sampled_from([None, None, None, "a fault"]), max_size=100),
    st.floats(0, 20),
    st.integers(1, 100),
)
def test_a_verdict_needs_its_cause_and_one_more_fault_never_helps(mode, recent, seconds, most):
    def action(recent):
        plan = Plan(mode, Revision("m:1", "", {}), 50, 10, most)
        verdict = verdicts.judge_trial(plan, "m:2", verdicts.Evidence(recent, seconds))
        return verdict and verdict.action

    faults = recent.count("a fault")
    assert action(recent) != "rollback" or (faults and mode != "shadow")
    assert action(recent) != "promote" or (mode == "probation" and seconds >= 10 and faults < most)
    assert action(recent) == "rollback" or mode == "shadow" or faults < most
    assert action(recent) != "rollback" or action([*recent[1:], "a fault"]) == "rollback"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([{"label": "a", "score": 0.9}, {"label": "b"}], [{"label": "a", "score": 0.6}], True),
        ([{"label": "a"}, {"label": "b"}], [{"label": "b"}, {"label": "a"}], False),
        (
            [{"label": "a", "box": 1}, {"label": "b", "box": 2}],
            [{"label": "b", "box": 3}, {"label": "a", "box": 4}],
            True,
        ),
        ([{"label": "a", "box": 1}], [{"label": "a", "box": 1}] * 2, False),
        ([{"label": "a"}], [], False),
        ({"y": [100.0, 0.001]}, {"y": [100.5, 0.002]}, True),
        ({"y": [100.0]}, {"y": [102.0]}, False),
        ([1000], [1001], False),
        ([10**400], [1.5], False),
        ("yes", "Yes", False),
    ],
)
def test_what_counts_as_agreement(old, new, expected):
    assert agreement.agree(msgspec.json.encode(old), msgspec.json.encode(new), None) == expected


@pytest.mark.parametrize(
    ("task", "output"),
    [
        ("question-answering", lambda text, score: {"answer": text, "score": score, "start": 0, "end": 3}),
        (
            "fill-mask",
            lambda text, score: [{"token_str": text, "score": score, "token": 1, "sequence": text}],
        ),
    ],
)
def test_answers_and_filled_masks_agree_by_their_best_text(task, output):
    old, surer, other = (
        msgspec.json.encode(output(*each)) for each in [("Ada", 0.6), ("Ada", 0.9), ("Bob", 0.6)]
    )
    assert (agreement.agree(old, surer, task), agreement.agree(old, other, task)) == (True, False)
