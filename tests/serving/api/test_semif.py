"""SemIf's routes, over a decision model that reports what it was asked."""

import json

import pytest

# Chooses each question's last option, and gives its input as the hash.
LAST = """
    import json

    class Model:
        def predict(self, items, contexts):
            return [{"answers": answers(item), "prompt_sha256": json.dumps(item)} for item in items]

    def answers(item):
        return {name: choose(question) for name, question in item["questions"].items()}

    def choose(question):
        *others, last = question["criteria"]
        return {"choice": last, "probabilities": dict.fromkeys(others, 0) | {last: 1}, "confidence": 1}
"""
OPTIONS = [{"id": "keep", "description": "Keep it"}, {"id": 7, "description": "Send it back"}]
DECISION = {"id": "d1", "question": "What now?", "options": OPTIONS}
ASKED = {"type": "choice", "instructions": "What now?", "criteria": {"keep": "Keep it", "7": "Send it back"}}


@pytest.fixture
def http(server, folder, name):
    server.client.start("b", server.add(folder({"handler.py": LAST, "model.yaml": "task: decision"}), name))
    return server.http


def test_a_decision_is_one_choice_question(http):
    reply = http.post("/decide", json=DECISION | {"state": {"parcel": "broken"}}).json()
    assert json.loads(reply["prompt_sha256"]) == {"state": {"parcel": "broken"}, "questions": {"d1": ASKED}}
    assert [reply[key] for key in ("id", "choice", "probabilities", "confidence")] == [
        "d1",
        7,
        {"keep": 0, "7": 1},
        1,
    ]
    assert reply["timing"]["batch_size"] == 1

    decisions = [DECISION | {"id": 2, "options": OPTIONS[::-1]}, DECISION]
    results = http.post("/decide/shared", json={"state": "s", "decisions": decisions}).json()["results"]
    assert [(result["id"], result["choice"]) for result in results] == [(2, "keep"), ("d1", 7)]
    assert [*json.loads(results[0]["prompt_sha256"])["questions"]] == ["2", "d1"]


def test_a_bad_decision_is_refused_by_its_key(server):
    cases = [
        ("/decide", DECISION | {"options": []}, "options"),
        ("/decide", DECISION | {"options": [{"id": 1}, {"id": "1"}]}, "options"),
        ("/decide", DECISION | {"question": None}, "question"),
        ("/decide/shared", {"decisions": [DECISION] * 2}, "decisions"),
        ("/decide/shared", {"decisions": [DECISION | {"state": "its own"}]}, "decisions"),
        ("/decide/shared", {"decisions": [DECISION | {"id": n} for n in range(1025)]}, "decisions"),
    ]
    for path, body, key in cases:
        reply = server.http.post(path, json=body | {"state": "s"})
        assert (reply.status_code, reply.json()["error"]["param"]) == (422, key)
