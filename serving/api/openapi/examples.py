"""Example requests and answers, by operation. A test sends them to a server, in this order.

They tell of one server. Its backend `sentiment` is a classifier with three versions, `double` an ONNX model,
and `prices` a table model. `chat`, `embed`, `rerank`, `speech` and `triage` have the language tasks.
"""

import json
from typing import Any

from msgspec import UNSET, Struct

from settings.backend import BackendSettings
from settings.policy import Policy

JSON = "application/json"
_FORM = "multipart/form-data"
_EVENTS = "text/event-stream"

PATH_VALUES = {
    "id": "sentiment",
    "model": "sentiment",
    "version": "1",
    "job": "review-17",
    "key": "checkout",
    "name": "double",
    "engine": "chat",
    "url_path": "reviews",
}
"""What stands in a path, unless an example has its own."""


class Example(Struct, kw_only=True):
    name: str = "Example"
    path: dict[str, str] = {}
    query: dict[str, Any] = {}
    takes: str = JSON
    body: Any = UNSET
    """Where the schema has a file, this has its name."""
    gives: str = JSON
    answer: Any = UNSET
    """Unset for a download."""


def _answers(answer: Any, **request: Any) -> list[Example]:
    """An operation's only example."""
    return [Example(answer=answer, **request)]


def _stream(*events: Any) -> str:
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts)


_TIME = "2026-03-02T09:30:00.000+00:00"
_SECONDS = 1772443800
_SHA256 = "9c1f5e0a7b3d48e2a6c4f0918d27b5e3c8a1d6f42e907b35a4c8e1f60d92b7a5"
_OK = {"status": "ok"}

# Models


def _identity(version: str) -> dict[str, Any]:
    return {
        "name": "sentiment",
        "version": version,
        "implhash": _SHA256[:32],
        "digest": f"sha256:{version}{_SHA256[1:]}",
        "disthash": _SHA256[::-1],
    }


def _version(version: str, **changes: Any) -> dict[str, Any]:
    return {
        **_identity(version),
        "legacy_implhash": None,
        "impl": "python",
        "size": 267_955_712,
        "created": _TIME,
        "labels": ["negative", "positive"],
        "threshold": None,
        "mapping": None,
        "sealed": False,
        "warnings": [],
        "metadata": {},
        **changes,
    }


_MODELS = {
    "import_model": [
        Example(
            name="An archive", takes="application/octet-stream", body="sentiment.tar", answer=_version("1")
        ),
        Example(
            name="A form",
            query={"version": "2"},
            takes=_FORM,
            body={"file": "retrained.tar"},
            answer=_version("2"),
        ),
    ],
    "missing_files": _answers({"missing": [_SHA256]}, body={"sha256": [_SHA256]}),
    "list_models": _answers({"models": [_version("1")]}),
    "list_versions": _answers({"models": [_version("1"), _version("2")]}),
    "read_model": _answers(_version("1")),
    "verify_model": _answers({"ok": True, "model": _identity("1")}),
    "export_model": [Example(query={"format": "zip"})],
}

# Backends

_POLICY = Policy().model_dump()
_STARTUP = {"load_seconds": 2.4, "examples_seconds": 0.03}
_REPLAY = {"status": "passed", "reason": None, "requests": 32, "agreement": 1.0, "latency_ratio": 0.97}
_SET = {
    "metric": "accuracy",
    "higher_is_better": True,
    "rows": 500,
    "labels": 2,
    "size": 61_440,
    "digest": f"sha256:{_SHA256}",
    "created": _TIME,
}


def _backend(version: str, **changes: Any) -> dict[str, Any]:
    model = f"sentiment:{version}"
    return {
        "id": "sentiment",
        "state": "Running",
        "ready": True,
        "model": _version(version),
        "candidate": None,
        "previous": None,
        "rollout": {"status": "none"},
        "device": "cpu",
        "device_reason": "auto: not cuda (no NVIDIA GPU was found), not rocm (no AMD GPU was found)",
        "workers": [{"pid": 4127, "state": "Running", "model": model, "device": "cpu", "node": None}],
        "last_error": None,
        "settings": BackendSettings(max_batch_size=16).model_dump(),
        "task": "classification",
        "inputs": [],
        "outputs": [],
        "queue": 0,
        "facts": {},
        "batch_sizes": {},
        "startup": _STARTUP,
        "policy": _POLICY,
        "evaluation": None,
        "sample": 0,
        "progress": None,
        "given_settings": {"max_batch_size": 16},
        **changes,
    }


def _changed(version: str, previous: str | None, rollout: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return _backend(version, previous=previous and _version(previous), rollout=rollout, sample=32, **changes)


def _tally(model: str) -> dict[str, Any]:
    return {"model": model, "requests": 0, "errors": 0, "median_ms": None, "p95_ms": None}


_CANARY = {
    "mode": "canary",
    "percent": 10.0,
    "seconds_left": None,
    "old": _tally("sentiment:2"),
    "new": _tally("sentiment:3"),
    "failures": 0,
    "compared": 0,
    "agreement": None,
    "dropped": 0,
}
_CANCELLED = _changed(
    "2",
    "2",
    {"status": "rolled_back", "kind": "switch"},
    last_error="sentiment:4 did not load: cancelled on request",
)
_HEALTH = {
    "id": "sentiment",
    "state": "Running",
    "ready": True,
    "model": "sentiment:1",
    "last_error": None,
    "queue": 0,
    "batch_sizes": {},
    "startup": _STARTUP,
    "costs": None,
    "problem": None,
}
_BACKENDS = {
    "start_backend": _answers(
        _backend("1"), body={"id": "sentiment", "model": "sentiment:1", "max_batch_size": 16}
    ),
    "list_backends": _answers({"backends": [_backend("1")]}),
    "read_backend": _answers(_backend("1")),
    "backend_events": _answers(
        {"events": [{"time": _TIME, "state": "Running", "reason": "sentiment:1 (start)", "kind": "start"}]}
    ),
    "backend_logs": _answers({"lines": [{"seq": 1, "time": _TIME, "pid": 4127, "text": "Loading weights"}]}),
}
_SWITCHING = {
    "replace_policy": _answers(_POLICY | {"min_agreement": 0.95}, body={"min_agreement": 0.95}),
    "change_policy": _answers(_POLICY, body={"min_agreement": None}),
    "read_policy": _answers(_POLICY),
    "replace_evaluation": _answers(_SET, takes="application/jsonl", body="reviews.jsonl"),
    "read_evaluation": _answers(_SET),
    "change_evaluation": _answers(_SET | {"metric": "f1"}, query={"metric": "f1"}),
    "delete_evaluation": _answers(_SET | {"metric": "f1"}),
    "switch_backend": [
        Example(
            name="At once",
            body={"model": "sentiment:2", "reason": "trained on the March reviews"},
            answer=_changed("2", "1", {"status": "succeeded", "kind": "switch", "replay": _REPLAY}),
        ),
        Example(
            name="A dry run",
            body={"model": "sentiment:3", "dry_run": True},
            answer=_changed("2", "1", {"status": "passed", "kind": "compare", "replay": _REPLAY}),
        ),
        Example(
            name="A canary",
            body={"model": "sentiment:3", "canary": 10},
            answer=_changed(
                "2", "1", {"status": "canary", "kind": "switch", "trial": _CANARY}, candidate=_version("3")
            ),
        ),
    ],
    "promote_backend": _answers(
        _changed("3", "2", {"status": "succeeded", "kind": "promote"}), body={"probation": 0}
    ),
    "rollback_backend": _answers(
        _changed("2", "1", {"status": "rolled_back", "kind": "rollback"}), body={"if_current": "sentiment:3"}
    ),
    "change_backend": _answers(
        _changed(
            "2",
            "2",
            {"status": "succeeded", "kind": "change"},
            settings=BackendSettings(max_batch_size=16, timeout=30).model_dump(),
            given_settings={"max_batch_size": 16, "timeout": 30},
        ),
        body={"timeout": 30},
    ),
    "restart_backend": _answers(_changed("2", "2", {"status": "succeeded"}), body={"strategy": "overlap"}),
    "cancel_operation": _answers(_CANCELLED),
}

# Predict and jobs

_REVIEWS = ["I love this product!", "It broke in a week."]
_POSITIVE = [{"label": "positive", "score": 0.98}]
_NEGATIVE = [{"label": "negative", "score": 0.95}]
_TIMING = {
    "queue_ms": 0.1,
    "preprocess_ms": 0.3,
    "inference_ms": 8.2,
    "postprocess_ms": 0.1,
    "server_ms": 9.1,
    "batch_size": 1,
}
_PREDICTION = {"output": _POSITIVE, "model": _identity("1"), "timing": _TIMING}
_JOB = {"id": "review-17", "backend": "sentiment", "created": _TIME, "expires": _TIME.replace("-02T", "-03T")}
_DONE_JOB = _JOB | {"status": "done"}
_PREDICT = {
    "predict": [
        Example(name="One input", body={"input": _REVIEWS[0]}, answer=_PREDICTION),
        Example(
            name="Several inputs",
            body={"inputs": _REVIEWS, "parameters": {"top_k": 1}},
            answer={"outputs": [_POSITIVE, _NEGATIVE], "model": _identity("1"), "timing": _TIMING},
        ),
        Example(name="A file", takes=_FORM, body={"file": "review.txt"}, answer=_PREDICTION),
    ],
    "predict_batch": _answers(
        {"results": [{"output": _POSITIVE}, {"output": _NEGATIVE}], "model": _identity("1")},
        body={"rows": [{"input": review} for review in _REVIEWS]},
    ),
    "read_inputs": _answers(
        {
            "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 2], "required": True}],
            "handler": False,
        },
        path={"id": "double"},
    ),
    "backend_ready": _answers(_OK),
    "backend_examples": _answers({"examples": [{"input": _REVIEWS[0], "parameters": {}}], "made_up": True}),
    "submit_job": _answers(_JOB | {"status": "queued"}, body={"id": "review-17", "input": _REVIEWS[0]}),
    "read_job": _answers(_DONE_JOB | _PREDICTION),
    "list_jobs": _answers(
        {"jobs": [_DONE_JOB | {"owner": "admin", "size": 423}], "next": None}, query={"backend": "sentiment"}
    ),
    "delete_job": _answers(_DONE_JOB | _PREDICTION),
    "clear_jobs": _answers({"deleted": 3}, query={"backend": "sentiment", "status": "done"}),
}

# Language models


def _served_by(backend: str) -> dict[str, str]:
    return {"model": backend, "model_version": f"{backend}:1"}


def _generated(kind: str, choice: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
    return {
        "id": f"{prefix}-{_SHA256[:32]}",
        "object": kind,
        "created": _SECONDS,
        **_served_by("chat"),
        "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}],
    }


def _chat(finish_reason: str = "stop", **message: Any) -> dict[str, Any]:
    choice = {"message": {"role": "assistant", **message}}
    return _generated("chat.completion", choice, finish_reason) | _TOKENS


def _chunk(finish_reason: str | None = None, **delta: Any) -> dict[str, Any]:
    return _generated("chat.completion.chunk", {"delta": delta}, finish_reason)


_TOKENS = {"usage": {"prompt_tokens": 24, "completion_tokens": 8, "total_tokens": 32}}
_READ_TOKENS = {"usage": {"prompt_tokens": 14, "total_tokens": 14, "truncated_inputs": 0}}
_CAPITAL = {"model": "chat", "messages": [{"role": "user", "content": "What is the capital of Norway?"}]}
_RAIN = {"role": "user", "content": "Is it raining in Oslo?"}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": _CITY}}]
_CALL = {
    "id": "call_5f2c",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
_PROMPT = {"prompt": "The capital of Norway is", "max_tokens": 8}
_COMPLETION = _generated("text_completion", {"text": " Oslo."}, "stop") | _TOKENS
_SERVED = {
    "id": "chat",
    "object": "model",
    "created": _SECONDS,
    "owned_by": "modelbay",
    "model_version": "chat:1",
    "task": "text-generation",
    "max_model_len": 8192,
    "dimensions": None,
    "modalities": ["text"],
}
_LANGUAGE = {
    "create_chat_completion": [
        Example(name="A question", body=_CAPITAL, answer=_chat(content="It is Oslo.")),
        Example(
            name="A stream",
            body=_CAPITAL | {"stream": True},
            gives=_EVENTS,
            answer=_stream(
                _chunk(role="assistant", content="It is"),
                _chunk(content=" Oslo."),
                _chunk("stop", content=""),
                "[DONE]",
            ),
        ),
        Example(
            name="A tool call",
            body={"model": "chat", "messages": [_RAIN], "tools": _TOOLS, "tool_choice": "required"},
            answer=_chat("tool_calls", content=None, tool_calls=[_CALL]),
        ),
        Example(
            name="A tool's result",
            body={
                "model": "chat",
                "messages": [
                    _RAIN,
                    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
                    {"role": "tool", "tool_call_id": _CALL["id"], "content": "Dry, 14 degrees"},
                ],
                "tools": _TOOLS,
            },
            answer=_chat(content="No, it is dry in Oslo."),
        ),
        Example(
            name="JSON that fits a schema",
            body=_CAPITAL | {"response_format": {"type": "json_schema", "json_schema": {"schema": _CITY}}},
            answer=_chat(content='{"city": "Oslo"}'),
        ),
    ],
    "create_completion": _answers(_COMPLETION, body={"model": "chat", **_PROMPT}),
    "create_engine_completion": _answers(_COMPLETION, body=_PROMPT),
    "create_embeddings": _answers(
        {
            "object": "list",
            "data": [{"object": "embedding", "index": 0, "embedding": [0.1, -0.7, 0.5, 0.5]}],
            **_served_by("embed"),
            **_READ_TOKENS,
        },
        body={"model": "embed", "input": ["A heron stands in the river."], "dimensions": 4},
    ),
    "rerank": _answers(
        {"results": [{"index": 1, "relevance_score": 0.93}], **_served_by("rerank"), **_READ_TOKENS},
        body={"model": "rerank", "query": "Does it last?", "documents": _REVIEWS, "top_n": 1},
    ),
    "list_served_models": _answers(
        {
            "object": "list",
            "data": [_SERVED],
            "models": [
                {"name": "chat", "description": "chat:1 (text-generation)", "release_date": _TIME[:10]}
            ],
        }
    ),
    "read_served_model": _answers(_SERVED, path={"model": "chat"}),
    "editor_token": _answers({"token": "placeholder", "expires_at": _SECONDS, "refresh_in": 43200}),
}

_SOUND = {"file": "speech.wav", "model": "speech"}
_HEARD = {"text": "Good morning.", **_served_by("speech")}
_TRANSCRIPTION = _HEARD | {"usage": {"type": "duration", "seconds": 2}}
_SPEECH = {
    "create_transcription": [
        Example(name="Text", takes=_FORM, body=_SOUND, answer=_TRANSCRIPTION),
        Example(
            name="Subtitles",
            takes=_FORM,
            body=_SOUND | {"response_format": "vtt"},
            gives="text/vtt",
            answer="WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nGood morning.\n\n",
        ),
        Example(
            name="A stream",
            takes=_FORM,
            body=_SOUND | {"stream": True},
            gives=_EVENTS,
            answer=_stream(
                {"type": "transcript.text.delta", "delta": "Good morning."},
                {"type": "transcript.text.done", **_HEARD},
            ),
        ),
    ],
    "create_translation": _answers(_TRANSCRIPTION, takes=_FORM, body=_SOUND),
}

_STATE = "The parcel came broken."
_DESK = {
    "type": "choice",
    "instructions": "Who handles it?",
    "criteria": {"shipping": "Deliveries", "sales": None},
}
_ANGRY = {"type": "noul", "instructions": "Is the writer angry?"}
_URGENCY = {"type": "score", "instructions": "How urgent is it?", "criteria": ["low", "high"]}
_CHOSEN = {"choice": "shipping", "probabilities": {"shipping": 0.9, "sales": 0.1}, "confidence": 0.8}
_ANSWERS = {
    "desk": {"type": "choice", **_CHOSEN},
    "angry": {"type": "noul", "noul": 0.35},
    "urgency": {
        "type": "score",
        "score": 0.75,
        "probabilities": {"0": 0.25, "1": 0.75},
        "legend": {"0": "low", "1": "high"},
        "confidence": 0.5,
    },
}
_SCORED = {"usage": {"input_tokens": 96, "output_tokens": 0}}
_DECIDED = {**_served_by("triage"), **_SCORED, "timing": _TIMING, "calibration": {"temperature": 1.0}}
_HASH = {"prompt_sha256": _SHA256}
_DECISION = {
    "id": "desk",
    "question": "Who handles it?",
    "options": [{"id": "shipping", "description": "Deliveries"}, {"id": "sales"}],
}
_DECISION_RESULT = {"id": "desk", **_CHOSEN, **_HASH, "timing": _TIMING, "model_version": "triage:1"}
_DECISIONS = {
    "decide": _answers(
        {"answers": _ANSWERS, **_DECIDED, **_HASH},
        body={
            "model": "triage",
            "state": _STATE,
            "questions": {"desk": _DESK, "angry": _ANGRY, "urgency": _URGENCY},
        },
    ),
    "decide_many": _answers(
        {"results": [{"id": 17, "answers": {"angry": _ANSWERS["angry"]}, **_SCORED, **_HASH}], **_DECIDED},
        body={"model": "triage", "states": [{"id": 17, "state": _STATE}], "questions": {"angry": _ANGRY}},
    ),
    "decide_one": _answers(_DECISION_RESULT, body={"model": "triage", "state": _STATE, **_DECISION}),
    "decide_shared": _answers(
        {"results": [_DECISION_RESULT]}, body={"model": "triage", "state": _STATE, "decisions": [_DECISION]}
    ),
}

# Other servers' protocols

_TENSOR = {"datatype": "FP32", "shape": [1, 2]}
_OF_A_MODEL = {
    "v2_model_ready": _answers(_OK | {"name": "double", "ready": True}),
    "v2_model_metadata": _answers(
        {
            "name": "double",
            "versions": ["1"],
            "platform": "onnx",
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}],
            "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 2]}],
        }
    ),
    "v2_model_config": _answers(
        {
            "name": "double",
            "platform": "onnx",
            "max_batch_size": 0,
            "input": [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 2]}],
            "output": [{"name": "y", "data_type": "TYPE_FP32", "dims": [-1, 2]}],
        }
    ),
    "v2_infer": _answers(
        {
            "model_name": "double",
            "model_version": "1",
            "outputs": [{"name": "y", **_TENSOR, "data": [2.0, 4.0]}],
        },
        body={"inputs": [{"name": "x", **_TENSOR, "data": [1, 2]}]},
    ),
}
_OPEN_INFERENCE = {
    "v2_server_metadata": _answers(
        {"name": "modelbay", "version": "0.1.0", "extensions": ["binary_tensor_data"]}
    ),
    "v2_live": _answers(_OK | {"live": True}),
    "v2_ready": _answers(_OK | {"ready": True}),
    **_OF_A_MODEL,
    **{f"{name}_of_version": examples for name, examples in _OF_A_MODEL.items()},
    "v2_repository_index": _answers(
        [{"name": "double", "version": "1", "state": "READY"}], body={"ready": True}
    ),
    "v2_repository_unload": _answers(_OK, body={}),
    "v2_repository_load": _answers(_OK, body={}),
}

_HOUSES = {"dataframe_split": {"columns": ["rooms", "area"], "data": [[3, 80.0]]}}
_PRICES = {"predictions": [285000.0]}
_MLFLOW = {
    "invocations": [
        Example(name="JSON", path={"id": "prices"}, body=_HOUSES, answer=_PRICES),
        Example(name="CSV", path={"id": "prices"}, takes="text/csv", body="houses.csv", answer=_PRICES),
    ],
    "invocations_of_only_backend": _answers(_PRICES, body=_HOUSES),
}

_TORCHSERVE = {
    "ping": _answers({"status": "Healthy"}),
    **{
        f"{method}_predictions{suffix}": _answers(_POSITIVE, takes="*/*", body="review.txt")
        for suffix in ("", "_of_version", "_with_path")
        for method in ("post", "put")
    },
}

# The server

_KEY = {"name": "checkout", "role": "predict", "backends": ["sentiment"], "rate": 200}
_STORED_KEY = _KEY | {"created": _TIME}
_ENTRY = {
    "id": 15,
    "time": _TIME,
    "actor": "admin",
    "action": "start",
    "target": "sentiment",
    "outcome": "succeeded",
    "backend": "sentiment",
    "model": "sentiment:1",
    "digest": _identity("1")["digest"],
    "request": {"max_batch_size": 16},
}


def _available(name: str) -> list[dict[str, Any]]:
    return [{"name": name, "available": True, "reason": None}]


_SERVER = {
    "live": _answers(_OK),
    "ready": _answers(_OK),
    "health": _answers(_OK | {"ready": True, "backends": [_HEALTH], "memory": None}),
    "metrics": _answers(
        "# HELP modelbay_backend_ready 1 if the backend can answer.\n"
        "# TYPE modelbay_backend_ready gauge\n"
        'modelbay_backend_ready{backend="sentiment",model="sentiment",version="1"} 1.0\n',
        gives="text/plain",
    ),
    "plugins": _answers(
        {"runtimes": _available("onnx"), "devices": _available("cpu"), "metrics": _available("accuracy")}
    ),
    "download_backup": [Example()],
    "read_caller": _answers({"name": "admin", "role": "admin", "backends": None}),
    "add_key": _answers(_STORED_KEY | {"token": "mbk_..."}, body=_KEY),
    "list_keys": _answers({"keys": [_STORED_KEY]}),
    "revoke_key": _answers(_STORED_KEY, query={"reason": "it was in a log"}),
    "read_audit": _answers({"entries": [_ENTRY], "next": None}, query={"target": "sentiment"}),
}

_TUNED = _version("3", threshold=[0.0, 0.8], metadata={"run": "a7"})
_CLEARING_UP = {
    "stop_backend": _answers(
        _CANCELLED | {"state": "Exited", "ready": False, "device": None, "device_reason": None, "workers": []}
    ),
    "edit_distro": _answers(
        _TUNED, path={"version": "3"}, body={"threshold": {"positive": 0.8}, "metadata": {"run": "a7"}}
    ),
    "delete_model": _answers(_TUNED, path={"version": "3"}),
    "prune": _answers({"deleted": [_version("1")], "kept": [_version("2")]}, query={"keep": 1}),
}

EXAMPLES: dict[str, list[Example]] = {
    **_MODELS,
    **_BACKENDS,
    **_SERVER,
    **_PREDICT,
    **_LANGUAGE,
    **_SPEECH,
    **_DECISIONS,
    **_OPEN_INFERENCE,
    **_MLFLOW,
    **_TORCHSERVE,
    **_SWITCHING,
    **_CLEARING_UP,
}
