"""Drive a streaming model step by step, as a worker does."""

import json

from backends.messages import Call, Item


def call(number, item, **parameters):
    return Call(number, "test", Item(json.dumps(item).encode(), True), json.dumps(parameters).encode(), True)


def run(model, joining):
    """`joining` has calls by step. Gives each call's pieces, output and last step."""
    results, pieces, step = {}, {}, 0
    while len(results) < sum(map(len, joining.values())):
        for outcome in model.stepper.step(joining.get(step, []), []):
            assert outcome.error is None
            if outcome.partial:
                pieces.setdefault(outcome.id, []).append(json.loads(outcome.output)["text"])
            else:
                results[outcome.id] = ("".join(pieces.get(outcome.id, [])), json.loads(outcome.output), step)
        step += 1
    return results
