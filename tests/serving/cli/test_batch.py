"""`modelbay batch`, against a real server."""

import base64
import csv
import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.servers import COMMAND, environment, free_port, run, wait_until

pytestmark = pytest.mark.slow

MIRROR = """
    class Model:
        def predict(self, items, contexts):
            return [[item, context.parameters] for item, context in zip(items, contexts)]
"""


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def spawn():
    """Starts the command, and does not wait for it."""
    started = []

    def start(server, *arguments, stderr=subprocess.PIPE):
        command = [COMMAND, "batch", *map(str, arguments)]
        variables = environment(MODELBAY_URL=server.url, TERM="xterm")
        started.append(
            subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=stderr, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_rows_come_back_in_order_and_bad_ones_fail_alone(server, puppet, name, tmp_path):
    server.client.start("b", server.add(puppet()), workers=2)
    lines = [json.dumps({"id": f"{number:05}", "input": number}) for number in range(3000)]
    lines[5] = '{"id": "a", "input": "refuse"}'
    lines[700] = '{"input": '
    lines[701] = '"poison"'
    lines[2000] = "[" * 150 + "]" * 150  # The server refuses a whole request with this.
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(lines))

    result = server.cli("batch", "b", source, "-o", target)
    assert (result.returncode, result.stdout) == (1, f"Wrote 3,000 rows (2,998 by {name}:1) to {target}\n")
    assert "Row 6 failed: not this one" in result.stderr
    assert "error: 4 of 3,000 rows failed" in result.stderr
    rows = read_lines(target)
    assert [row["row"] for row in rows] == list(range(1, 3001))
    errors = {index: row["error"]["message"] for index, row in enumerate(rows) if "error" in row}
    assert list(errors) == [5, 700, 701, 2000]
    assert errors[700].startswith("line 701: it is not valid UTF-8 JSON")
    assert "poisoned" in errors[701]
    assert "max_json_depth" in errors[2000]
    for index in set(range(3000)) - errors.keys():
        output = {"echo": index, "mark": None}
        assert rows[index] == {"row": index + 1, "id": f"{index:05}", "output": output, "model": f"{name}:1"}

    again = server.cli("batch", "b", source, "-o", target, "--json")
    summary = {"rows": 3000, "failed": 4, "resumed_after": 3000, "models": {f"{name}:1": 2998}}
    assert (again.returncode, json.loads(again.stdout), read_lines(target)) == (1, summary, rows)


def test_a_folder_with_the_predict_token_parameters_and_a_file_that_is_too_large(launch, folder, tmp_path):
    server = launch(
        MODELBAY_TOKEN="admin-secret", MODELBAY_PREDICT_TOKEN="user-secret", MODELBAY_MAX_BODY_SIZE="100000"
    )
    server.client.start("b", server.add(folder({"handler.py": MIRROR}), "mirror"))
    files = {
        "b/c.bin": b"\0\xff",
        "a.txt": "text\n",
        "big.bin": bytes(3_000_000),
        "d.json": "[1]",
        ".DS_Store": "",
    }
    target = tmp_path / "out.jsonl"
    arguments = ("batch", "b", folder(files), "-o", target, "--param", "k=2")
    assert "a token is needed" in server.cli(*arguments).stderr
    assert not target.exists()

    assert server.cli(*arguments, "--token", "user-secret").returncode == 1
    assert [(row["file"], row.get("output") or row["error"]["code"]) for row in read_lines(target)] == [
        ("a.txt", ["text", {"k": 2}]),
        ("b/c.bin", [{"b64": base64.b64encode(b"\0\xff").decode()}, {"k": 2}]),
        ("big.bin", "too_large"),
        ("d.json", [[1], {"k": 2}]),
    ]


def test_a_terminal_gets_a_progress_bar_and_the_flags_parameters_win(server, folder, tmp_path, spawn):
    server.client.start("b", server.add(folder({"handler.py": MIRROR}), "mirror"))
    source = write_lines(tmp_path / "in.jsonl", [{"input": 1, "parameters": {"a": 1, "b": 1}}, 2])
    screen, terminal = pty.openpty()
    process = spawn(server, "b", source, "-o", tmp_path / "out.jsonl", "-p", "b=2", stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as reader:
        while chunk := reader.read(4096):
            shown += chunk
    assert (process.wait(), b"2 of 2 rows" in shown) == (0, True)
    assert [row["output"] for row in read_lines(tmp_path / "out.jsonl")] == [
        [1, {"a": 1, "b": 2}],
        [2, {"b": 2}],
    ]


@pytest.mark.parametrize(("ending", "suffix"), [(signal.SIGKILL, "csv"), (signal.SIGINT, "jsonl")])
def test_a_resumed_run_equals_an_uninterrupted_one(server, puppet, tmp_path, spawn, ending, suffix):
    notes, gate = tmp_path / "notes", tmp_path / "gate"
    server.client.start("b", server.add(puppet(notes=str(notes))))
    values = [{"id": f'two\n"lines", {number}', "input": f"r{number}"} for number in range(9000)]
    values[3]["input"] = "refuse"
    values[8000]["input"] = {"wait": str(gate)}
    source, target = write_lines(tmp_path / "in.jsonl", values), tmp_path / f"out.{suffix}"

    process = spawn(server, "b", source, "-o", target)
    wait_until((tmp_path / "gate.reached").exists)
    assert "another batch is writing" in server.cli("batch", "b", source, "-o", target).stderr
    process.send_signal(ending)
    stderr = process.communicate()[1]
    if ending == signal.SIGINT:
        assert (process.returncode, "run the same command to resume" in stderr) == (130, True)
    assert target.stat().st_size

    gate.touch()
    resumed = server.cli("batch", "b", source, "-o", target, "--json")
    summary = json.loads(resumed.stdout)
    assert (resumed.returncode, summary["rows"], summary["failed"]) == (1, 9000, 1)
    if ending == signal.SIGINT:
        assert summary["resumed_after"] >= 4000
        assert notes.read_text().splitlines().count("r0") == 1
    whole = tmp_path / f"whole.{suffix}"
    server.cli("batch", "b", source, "-o", whole)
    assert target.read_bytes() == whole.read_bytes()


def test_a_run_that_has_no_room_to_write_says_so_and_resumes(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet()))
    arguments = ["batch", "b", write_lines(tmp_path / "in.jsonl", range(99)), "-o", tmp_path / "out.jsonl"]
    limited = ["bash", "-c", 'ulimit -f 2; exec "$@"', "bash", COMMAND, *arguments, "--url", server.url]
    result = subprocess.run(limited, env=environment(), capture_output=True, text=True)
    assert result.stderr.endswith("out.jsonl: File too large\n"), result.stderr
    assert server.cli(*arguments).returncode == 0
    assert [row["output"]["echo"] for row in read_lines(tmp_path / "out.jsonl")] == list(range(99))


def test_a_switch_and_a_restart_lose_no_row(launch, puppet, name, tmp_path, spawn):
    port = str(free_port())
    server = launch("--port", port)
    server.client.start("b", server.add(puppet(mark=1)), drain_timeout=0.1)
    values = list(range(15_000))
    values[5000], values[12_000] = ({"wait": str(tmp_path / gate)} for gate in ("first", "second"))
    target = tmp_path / "out.jsonl"
    process = spawn(server, "b", write_lines(tmp_path / "in.jsonl", values), "-o", target)

    wait_until((tmp_path / "first.reached").exists)
    server.client.switch("b", server.add(puppet(mark=2)), force=True)
    (tmp_path / "first").touch()
    wait_until((tmp_path / "second.reached").exists)
    server.kill()
    (tmp_path / "second").touch()
    launch("--port", port)

    stdout, stderr = process.communicate()
    assert (process.returncode, "Trying again" in stderr) == (0, True), stderr
    rows = read_lines(target)
    assert [row["output"]["echo"] for row in rows] == values
    assert all(row["model"] == f"{name}:{row['output']['mark']}" for row in rows)
    by_old = sum(row["output"]["mark"] == 1 for row in rows)
    assert f"({by_old:,} by {name}:1, {15_000 - by_old:,} by {name}:2)" in stdout


def test_a_stopped_backend_ends_the_run_and_fails_no_row(server, puppet, tmp_path, spawn):
    model = server.add(puppet())
    server.client.start("b", model, drain_timeout=0.1)
    values = [1, {"wait": str(tmp_path / "gate")}, 3]
    arguments = ("b", write_lines(tmp_path / "in.jsonl", values), "-o", tmp_path / "out.jsonl")
    process = spawn(server, *arguments, "--overwrite")
    wait_until((tmp_path / "gate.reached").exists)
    server.client.stop("b")
    assert "run it without --overwrite to resume" in process.communicate()[1]
    assert process.returncode == 1

    (tmp_path / "gate").touch()
    server.client.start("b", model)
    assert server.cli("batch", *arguments).returncode == 0
    assert [row["output"]["echo"] for row in read_lines(tmp_path / "out.jsonl")] == values


def test_a_spreadsheets_csv_gives_a_table_models_own_answers(server, tmp_path):
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import FixedThresholdClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = pd.DataFrame({"zip": ["007", "NA", "7"], "size": [1.5, -2.0, 0.25]})
    encoder = make_column_transformer((OneHotEncoder(), ["zip"]), remainder="passthrough")
    tuned = FixedThresholdClassifier(LogisticRegression(), threshold=0.2)
    model = make_pipeline(encoder, tuned).fit(frame, ["=a", "é", "=a"])
    chosen = model.classes_.searchsorted(model.predict(frame))
    assert list(chosen) != list(model.predict_proba(frame).argmax(axis=1))
    joblib.dump(model, tmp_path / "homes.joblib")
    server.client.start("b", server.add(tmp_path / "homes.joblib"))
    source, target = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text(
        "\ufeffHomes;;\nid;size;zip\n01;1,5;007\n;;\n-2;-2;NA\n@3;0,25;7\n4;big;7\n", newline="\r\n"
    )

    assert server.cli("batch", "b", source, "-o", target).returncode == 1
    *rows, failed = read_csv(target)
    assert [row["id"] for row in rows] == ["01", "-2", "'@3"]
    assert [row["output"] for row in rows] == [label.replace("=", "'=") for label in model.predict(frame)]
    assert [float(row["score"]) for row in rows] == pytest.approx(
        model.predict_proba(frame)[range(3), chosen]
    )
    assert (failed["id"], failed["output"], '"big"' in failed["error"]) == ("4", "", True)


def test_the_output_is_never_the_input(tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [1])
    (tmp_path / "link.jsonl").hardlink_to(source)
    nowhere = {"MODELBAY_URL": f"127.0.0.1:{free_port()}"}
    assert (
        "is the input"
        in run("batch", "b", source, "-o", tmp_path / "link.jsonl", "--overwrite", **nowhere).stderr
    )
    assert "is inside" in run("batch", "b", tmp_path, "-o", source, "--overwrite", **nowhere).stderr
    assert source.read_text() == "1\n"


def test_memory_stays_level(launch, folder, tmp_path, spawn):
    """benchmarks/batch.py does the same with a million rows."""
    server = launch()
    server.client.start("b", server.add(folder({"handler.py": MIRROR}), "mirror"), max_batch_size=256)

    def peaks(count):
        source, target = tmp_path / f"{count}.csv", tmp_path / f"{count}-out.csv"
        source.write_text("id,a,b\n" + "".join(f"{row},{row}.5,{'word ' * 80}\n" for row in range(count)))
        process = spawn(server, "b", source, "-o", target)
        watched, highest = [psutil.Process(process.pid), psutil.Process(server.process.pid)], [0, 0]

        def has_ended():
            with suppress(psutil.Error):
                highest[:] = map(max, highest, (each.memory_info().rss for each in watched))
            return process.poll() is not None

        wait_until(has_ended, 300)
        assert process.returncode == 0
        assert read_csv(target)[-1]["id"] == str(count - 1)
        return highest

    small, large = peaks(10_000), peaks(100_000)  # The larger file alone has 40 MB.
    assert [after - before < 15 << 20 for before, after in zip(small, large, strict=True)] == [True, True]
