"""`modelbay bench`, and the examples that it sends."""

import json

import pytest

from serving.cli.loadgen import percentile
from tests import bundles


def sent(notes):
    return {*notes.read_text().splitlines()}


def test_percentiles_are_by_nearest_rank():
    seconds = [each / 1000 for each in range(1, 201)]
    assert [percentile(seconds, share) for share in (0.5, 0.9, 0.99, 1)] == [100, 180, 198, 200]
    assert (percentile([0.002], 0.5), percentile([], 0.5)) == (2, None)


@pytest.mark.slow
def test_it_sends_the_bundles_examples_and_counts_every_answer(launch, puppet, tmp_path):
    server, notes = launch(MODELBAY_TOKEN="secret"), tmp_path / "notes"
    bundle = puppet({"examples": [{"input": "one"}, {"file": "two.bin"}]}, notes=str(notes), delay=0.01)
    server.client.start("b", server.add(bundles.write(bundle, {"two.bin": b"\xff"})))
    notes.unlink()
    result = server.cli("bench", "b", "-c", "1,4", "-s", "0.3", "--json", MODELBAY_TOKEN="secret")
    levels = json.loads(result.stdout)["levels"]
    assert (result.returncode, [(each["clients"], each["errors"]) for each in levels]) == (
        0,
        [(1, {}), (4, {})],
    )
    assert all(10 <= each["p50_ms"] <= each["p90_ms"] <= each["p99_ms"] <= each["max_ms"] for each in levels)
    assert len(notes.read_text().splitlines()) == 1 + sum(each["requests"] for each in levels)
    assert sent(notes) == {"one", repr(b"\xff")}


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_sends_each_line_of_a_file_and_shows_errors(server, puppet, tmp_path, encoding):
    notes, file = tmp_path / "notes", tmp_path / "inputs.jsonl"
    server.client.start("b", server.add(puppet(notes=str(notes))))
    file.write_text('"é"\r\n\r\n{"inputs": [1, 2]}\r\n{"input": "refuse"}', encoding)
    result = server.cli("bench", "b", file, "more", "-c", "4", "-s", "0.5")
    assert (result.returncode, sent(notes)) == (1, {"é", "1", "2", "refuse", "more"})
    assert ("P99 MS" in result.stdout, "invalid_input" in result.stdout) == (True, True)
    assert "First, input 3: not this one" in result.stderr


@pytest.mark.slow
def test_without_examples_an_input_is_made_up(server, folder, tmp_path):
    server.client.start(
        "b", server.add(folder({"model.onnx": bundles.onnx_model().SerializeToString()})), lazy=True
    )
    assert server.client.examples("b") == {
        "examples": [{"input": {"x": [[1, 1]]}, "parameters": {}}],
        "made_up": True,
    }
    (tmp_path / "bad.jsonl").write_text('"a"\nplain text\n')
    for arguments, status, words in (
        (["-c", "1", "-s", "0.1"], 0, "the input is made up"),
        (["words"], 1, "takes tensors"),
        ([tmp_path / "bad.jsonl"], 1, "line 2 of"),
        ([tmp_path], 1, "is a folder"),
        (["-c", "0"], 2, "from 1 to"),
    ):
        result = server.cli("bench", "b", *arguments)
        assert (result.returncode, words in result.stderr) == (status, True), result.stderr
