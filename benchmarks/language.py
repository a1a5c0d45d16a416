"""Measure the cost of constrained decoding, shared states in decisions, and decision accuracy.

    .venv/bin/python benchmarks/language.py [constraints] [sharing] [accuracy]

Downloads 1.9 GB of models. Exits with 1 if a target is missed.
"""

import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import Server, report, running, timed

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("the sea", "bread", "old trains", "winter")
ROUNDS = 3
NEW_TOKENS = 96
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "born": {"type": "string", "format": "date"},
    "note": {"type": "string"},
}
PEOPLE = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON]},
    "minItems": 20,
}


@contextmanager
def serving(server: Server, repository: str, **options: Any) -> Iterator[None]:
    server.client.start("b", server.client.import_model(f"hf:{repository}")["name"], options=options)
    yield
    server.client.stop("b")


def constraints(server: Server) -> list[bool]:
    """Both kinds of request make as many tokens. No two have the same schema, so compiling counts too."""
    numbers = itertools.count()

    def ask(is_constrained: bool) -> None:
        parameters = {"max_tokens": NEW_TOKENS, "ignore_eos": True}
        if is_constrained:
            schema = PEOPLE | {"title": f"List {next(numbers)}"}
            parameters["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        messages = [{"role": "user", "content": "List twenty people in JSON."}]
        reply = server.client.predict("b", {"messages": messages}, parameters=parameters)
        if reply["usage"]["output_tokens"] != NEW_TOKENS:
            raise RuntimeError(f"an answer does not have {NEW_TOKENS} tokens")

    def ms_per_token(is_constrained: bool, clients: int) -> float:
        with ThreadPoolExecutor(clients) as pool:
            return 1000 * timed(lambda: [*pool.map(ask, [is_constrained] * clients)]) / NEW_TOKENS / clients

    results = []
    for options in ({"engine": "torch"}, {"engine": "openvino"}, {"precision": "int8"}):
        with serving(server, SMOL, **options):
            ask(True)
            for clients in (1, 16):
                rounds = [(ms_per_token(False, clients), ms_per_token(True, clients)) for _ in range(5)]
                print(f"{SMOL}, {options}, {clients} at once")
                report("  free", statistics.median(free for free, _ in rounds), "ms a token")
                ratio = statistics.median(constrained / free for free, constrained in rounds)
                results.append(report("  constrained, as a ratio", ratio, "", 1.2))
    return results


def sharing(server: Server) -> list[bool]:
    state = " ".join(f"Order {n} of {TOPICS[n % 4]} books left on day {n * 3}." for n in range(50))
    questions = {f"q{n}": {"type": "noul", "instructions": f"Did order {n} leave?"} for n in range(16)}

    def ask(some: dict[str, Any]) -> dict[str, Any]:
        return server.client.predict("b", {"state": state, "questions": some})

    with serving(server, SMOL, task="decision"):
        tokens = ask({"q0": questions["q0"]})["usage"]["input_tokens"]
        rounds = [
            (
                timed(lambda: ask(questions)),
                timed(lambda: [ask({name: questions[name]}) for name in questions]),
            )
            for _ in range(ROUNDS)
        ]
    together, apart = map(statistics.median, zip(*rounds, strict=True))
    print(f"{SMOL}, {tokens} tokens for the state and one question")
    report("  16 questions in one request", together, "s")
    report("  16 requests", apart, "s")
    return [report("  ratio", together / apart, "", 1 / 3)]


def accuracy(server: Server) -> list[bool]:
    cases = json.loads(Path(__file__).with_name("decisions.json").read_text())
    for repository in (SMOL, "facebook/bart-large-mnli"):
        inputs = [{"state": each["state"], "questions": cases["questions"]} for each in cases["cases"]]
        with serving(server, repository, task="decision"):
            answers = [server.client.predict("b", each)["output"]["answers"] for each in inputs]
        print(repository)
        for name in cases["questions"]:
            right = sum(
                _verdict(got[name]) == case[name] for got, case in zip(answers, cases["cases"], strict=True)
            )
            print(f"  {name}: {right} of {len(answers)}")
    return []


def _verdict(answer: dict[str, Any]) -> Any:
    return answer["choice"] if answer["type"] == "choice" else answer["noul"] > 0.5


def main() -> None:
    measures = {each.__name__: each for each in (constraints, sharing, accuracy)}
    if unknown := set(sys.argv[1:]) - measures.keys():
        sys.exit(f"unknown: {', '.join(unknown)}\n{__doc__}")
    with tempfile.TemporaryDirectory(prefix="modelbay-benchmark-") as folder, running(Path(folder)) as server:
        results = [met for name in sys.argv[1:] or measures for met in measures[name](server)]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
