"""Put into words what a replay, an evaluation and a trial have found."""

import sys
from typing import Any, TextIO

from serving.cli import output
from serving.logs import printable
from serving.previews import truncate

_ROWS_IN_BRIEF = 5
_INPUT_WIDTH = 80
_ROW_COLUMNS = ("INPUT", "EXPECTED", "ACTIVE", "CANDIDATE")

Json = dict[str, Any]


def describe_replay(replay: Json) -> str:
    measures = []
    if replay["requests"]:
        agreement = "not measured" if replay["agreement"] is None else f"{replay['agreement']:.0%}"
        measures.append(f"agreement {agreement}")
    if replay["latency_ratio"] is not None:
        measures.append(_latency(replay["latency_ratio"], replay.get("timing")))
    if replay["status"] == "passed":
        return f"passed on {replay['requests']} request(s): {', '.join(measures)}"
    return "; ".join([f"{replay['status']}: {replay['reason']}", *measures])


def describe_evaluation(evaluation: Json) -> str:
    status, metric, candidate = evaluation["status"], evaluation["metric"], evaluation["candidate"]
    if candidate is None:
        return f"{status}: {evaluation['reason']}"
    if evaluation["active"] is None:
        return f"{status} on {evaluation['rows']:,} rows: {metric} {candidate:.4g}"
    low, high = evaluation["interval"]
    return (
        f"{status} on {evaluation['rows']:,} rows: {metric} {evaluation['active']:.4g} -> {candidate:.4g} "
        f"({evaluation['difference']:+.3g}, 95% interval {low:+.3g} to {high:+.3g}); "
        f"{evaluation['improved']:,} row(s) better, {evaluation['regressed']:,} worse"
    )


def describe_evidence(trial: Json) -> str:
    parts = [f"{trial['new']['requests']} request(s)", f"{trial['failures']} failure(s)"]
    if trial.get("overloaded"):
        parts.append(f"{trial['overloaded']} lost to overload that is not its fault")
    if trial["compared"]:
        parts.append(f"agreement {trial['agreement']:.0%} on {trial['compared']} outputs")
    if timing := trial.get("timing"):
        parts.append(_latency(timing["ratio"], timing))
    return ", ".join(parts)


def describe_set(labelled: Json) -> str:
    labels = f" with {labelled['labels']:,} labels" if labelled["labels"] else ""
    return f"{labelled['rows']:,} rows{labels}, scored by {labelled['metric']}"


def warnings_of(report: Json) -> list[str]:
    parts = (report.get(part) or {} for part in ("replay", "evaluation", "trial"))
    return [warning for part in parts for warning in part.get("warnings", ())]


def print_brief(report: Json) -> None:
    """For a switch or a promotion, on standard error. A refusal comes with its worst rows."""
    _print_summary(report, sys.stderr)
    evaluation = report.get("evaluation")
    if evaluation and evaluation["status"] == "refused":
        _print_rows("WORSE", evaluation["regressions"][:_ROWS_IN_BRIEF], evaluation["regressed"], sys.stderr)


def print_whole(report: Json) -> None:
    """For a comparison, on standard output."""
    _print_summary(report, sys.stdout)
    if evaluation := report["evaluation"]:
        if labels := evaluation["labels"]:
            print()
            rows = [
                (row["label"], row["rows"], _score(row["active"]), _score(row["candidate"])) for row in labels
            ]
            output.table(("LABEL", "ROWS", "ACTIVE", "CANDIDATE"), rows)
        _print_rows("WORSE", evaluation["regressions"], evaluation["regressed"], sys.stdout)
        _print_rows("BETTER", evaluation["improvements"], evaluation["improved"], sys.stdout)
    if report["replay"] and (differences := report["replay"]["differences"]):
        print()
        output.table(
            ("REQUEST", "INPUT", "ACTIVE", "CANDIDATE"),
            [
                (row["request"], truncate(row["input"], _INPUT_WIDTH), row["active"], row["candidate"])
                for row in differences
            ],
        )


def _print_summary(report: Json, file: TextIO) -> None:
    lines = []
    if replay := report.get("replay"):
        warning = "WARNING: " if replay["status"] == "skipped" else ""
        lines.append(f"{warning}replay {describe_replay(replay)}")
    if evaluation := report.get("evaluation"):
        lines.append(f"evaluation {describe_evaluation(evaluation)}")
    if trial := report.get("trial"):
        lines.append(f"{trial['mode']}: {describe_evidence(trial)}")
    for line in lines + [f"WARNING: {warning}" for warning in warnings_of(report)]:
        print(printable(line), file=file)


def _print_rows(title: str, rows: list[Json], total: int, file: TextIO) -> None:
    if not rows:
        return
    print(file=file)
    cells = [
        (row["row"], truncate(row["input"], _INPUT_WIDTH), row["expected"], row["active"], row["candidate"])
        for row in rows
    ]
    output.table((title, *_ROW_COLUMNS), cells, file)
    if total > len(rows):
        print(f"and {total - len(rows):,} more", file=file)


def _latency(ratio: float, timing: Json | None) -> str:
    if not timing:
        return f"about {ratio:.2f} times the latency"
    return (
        f"{ratio:.2f} times the latency ({timing['active_ms']:,.4g} ms -> {timing['candidate_ms']:,.4g} ms)"
    )


def _score(score: float | None) -> str:
    return "-" if score is None else f"{score:.3f}"
