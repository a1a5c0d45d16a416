"""The description says what every body holds, and its examples are true."""

import json
import re

import jsonschema
import pytest

from serving.api.app import ROUTES
from serving.api.openapi.document import describe
from serving.api.openapi.examples import EXAMPLES
from tests import bundles
from tests.fakes import example_models
from tests.servers import Server, wait_until

# The values that have no shape of ours, by whose they are.
FREE = {
    "a model's input, output or parameters": r"""
        (Predict|Submission|BatchRow|Example)\.(inputs?|parameters) | (Prediction|Job|BatchResult)\.outputs?
        | Infer(red)?\.parameters | InferInput\.data | Invocation\.(dataframe_records|instances|inputs|params)
        | SplitFrame\.data | Invoked\.predictions | \w+_predictions\w*
        | create_chat_completion\.chat_template_kwargs
    """,
    "what a decision model reads": r"""
        \w+\.(state|question|instructions|criteria) | NoulCriteria\.\w+ | DecisionOption\.description
        | ScoreAnswer\.legend
    """,
    "the caller's JSON Schema, or what fits it": r"""
        NamedSchema\.schema | Function\.parameters | CalledFunction\.arguments
    """,
    "an owner's notes, or a runtime's options": r"\w+\.metadata | JsonValue",
    "whatever was asked, right or wrong": r"AuditEntry\.request | v2_repository_(un)?load\.parameters",
}
# Their values do not depend on the model or the clock, so an example must have the real ones.
FIXED_KEYS = {
    "status",
    "state",
    "kind",
    "object",
    "type",
    "role",
    "finish_reason",
    "version",
    "model_version",
}


@pytest.fixture(scope="module")
def document():
    return json.loads(json.dumps(describe(ROUTES, "")))


def operations(document):
    return {
        operation["operationId"]: operation | {"method": method, "path": path}
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


def requests_of(operation):
    return operation.get("requestBody", {}).get("content", {})


def answers_of(operation):
    return next(iter(operation["responses"].values()))["content"]


def bare_places(schema, place):
    """Where a schema allows anything, any object or any list."""
    parts = [
        *schema.get("anyOf", ()),
        *schema.get("prefixItems", ()),
        *schema.get("patternProperties", {}).values(),
    ]
    parts += [schema[key] for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    is_told = parts or schema.keys() & {"properties", "$ref", "enum", "const"}
    if not is_told and schema.get("type") in (None, "object", "array"):
        yield place
    for part in parts:
        yield from bare_places(part, place)
    for name, field in schema.get("properties", {}).items():
        yield from bare_places(field, f"{place}.{name}")


def test_only_what_is_free_has_no_shape(document):
    schemas = [*document["components"]["schemas"].items()]
    for name, operation in operations(document).items():
        contents = [requests_of(operation), *(each["content"] for each in operation["responses"].values())]
        schemas += [(name, media["schema"]) for content in contents for media in content.values()]
    bare = {place for name, schema in schemas for place in bare_places(schema, name)}
    free = [re.compile(pattern, re.VERBOSE) for pattern in FREE.values()]
    assert sorted(place for place in bare if not any(each.fullmatch(place) for each in free)) == []


def test_every_stream_says_what_its_events_hold(document):
    streams = [answers_of(operation).get("text/event-stream") for operation in operations(document).values()]
    assert {"x-events" in stream for stream in streams if stream} == {True}


def test_a_fields_docstring_describes_it(document):
    schemas = document["components"]["schemas"]
    assert schemas["JobPage"]["properties"]["next"]["description"].startswith("Give it as `before`")
    assert schemas["ChatCompletion"]["properties"]["created"]["description"] == "Seconds since 1970."
    found = operations(document)
    for name in ("create_chat_completion", "create_transcription"):
        [request] = requests_of(found[name]).values()
        assert request["schema"]["properties"]["model"]["description"].startswith("A backend's id")


def test_every_operation_has_its_group_and_its_role(document):
    found = operations(document)
    groups = {name: operation["tags"][0] for name, operation in found.items()}
    assert {*groups.values()} == {tag["name"] for tag in document["tags"]}
    assert {name for name, group in groups.items() if group == "Server"} == {
        *("live", "ready", "health", "metrics", "plugins", "download_backup")
    }
    roles = {
        name: found[name]["security"][:1]
        for name in ("live", "predict", "metrics", "switch_backend", "add_key")
    }
    assert roles == {
        "live": [],
        "predict": [{"token": ["predict"]}],
        "metrics": [{"token": ["read"]}],
        "switch_backend": [{"token": ["deploy"]}],
        "add_key": [{"token": ["admin"]}],
    }


def test_every_operation_has_an_example(document):
    found = operations(document)
    assert EXAMPLES.keys() == found.keys()
    for name, operation in found.items():
        if requests := requests_of(operation).values():
            assert any("examples" in media for media in requests), name
        answers = answers_of(operation).values()
        is_download = all(media["schema"].get("format") == "binary" for media in answers)
        assert is_download or any("examples" in media for media in answers), name


def closed(schema):
    """A copy that refuses the keys that it does not list."""
    if isinstance(schema, list):
        return [*map(closed, schema)]
    if not isinstance(schema, dict):
        return schema
    more = (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )
    return more | {key: closed(value) for key, value in schema.items()}


@pytest.fixture(scope="module")
def faults(document):
    """Gives a value's faults against a media type's schema, or against that of its events."""
    components = closed(document["components"])
    components["schemas"]["Facts"]["additionalProperties"] = True  # A runtime may add its own.

    def find(media, value):
        schema = closed(media.get("x-events", media["schema"])) | {"components": components}
        validator = jsonschema.Draft202012Validator(schema)
        values = events_in(value) if "x-events" in media else [value]
        return [
            f"{error.json_path}: {error.message}" for each in values for error in validator.iter_errors(each)
        ]

    return find


def events_in(stream):
    return [json.loads(data) for data in re.findall(r"(?m)^data: (\{.*)", stream)]


def test_the_examples_fit_their_schemas(document, faults):
    found = [
        f"{name}, {title}: {fault}"
        for name, operation in operations(document).items()
        for place in [
            *operation["parameters"],
            *requests_of(operation).values(),
            *answers_of(operation).values(),
        ]
        for title, example in place.get("examples", {}).items()
        for fault in faults(place, example["value"])
    ]
    assert found == []


def untruths(shown, real, place="$"):
    """What an example shows that the real answer lacks. It may leave keys out, and has its own figures."""
    if isinstance(shown, dict) and isinstance(real, dict):
        for key, value in shown.items():
            if key not in real or (key in FIXED_KEYS and isinstance(value, str) and value != real[key]):
                yield f"{place}.{key} is {real.get(key, 'absent')!r}, not {value!r}"
            else:
                yield from untruths(value, real[key], f"{place}.{key}")
    elif isinstance(shown, list) and isinstance(real, list):
        for item in shown:
            yield from min(
                ([*untruths(item, each, f"{place}[]")] for each in real),
                key=len,
                default=[f"{place} is empty"],
            )
    elif type(shown) is not type(real) and {type(shown), type(real)} != {int, float}:
        yield f"{place} is {real!r}, not like {shown!r}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server that the examples tell of, before it has `sentiment`."""
    import pandas as pd
    import skops.io
    from sklearn.linear_model import LinearRegression

    folder = tmp_path_factory.mktemp("examples")
    houses = pd.DataFrame({"rooms": [2, 4], "area": [50.0, 120.0]})
    models = {
        "double": {"model.onnx": bundles.onnx_model().SerializeToString()},
        "prices": {"model.skops": skops.io.dumps(LinearRegression().fit(houses, [2e5, 4e5]))},
        **{name: example_models.language_model(name) for name in example_models.LANGUAGE_MODELS},
    }
    server = Server(
        folder / "server", MODELBAY_TOKEN="secret", PYTHONPATH=example_models.install(folder / "plugin")
    )
    try:
        server.http.headers["Authorization"] = "Bearer secret"
        for name, files in models.items():
            server.client.start(name, server.add(bundles.write(folder / name, files), name))
        yield server
    finally:
        server.kill()
    assert "unexpected error" not in server.log


def send_example(server, operation, title):
    """Send it as a reader would: from what the description has, and nothing else."""
    files = {
        "sentiment.tar": bundles.tar(example_models.sentiment("first")),
        "retrained.tar": bundles.tar(example_models.sentiment("second")),
        "review.txt": b"I love this product!",
        "reviews.jsonl": b'{"input": "Good.", "expected": "positive"}\n',
        "houses.csv": b"rooms,area\n3,80.0\n",
        "speech.wav": b"RIFF",
    }
    values = {"path": {}, "query": {}}
    for parameter in operation["parameters"]:
        if example := parameter.get("examples", {}).get(title):
            values[parameter["in"]][parameter["name"]] = example["value"]
    sent = {}
    match example_in(requests_of(operation), title):
        case "application/json", body:
            sent = {"json": body}
        case "multipart/form-data", {"file": file, **fields}:
            sent = {"files": {"file": (file, files[file])}, "data": fields}
        case media_type, str(file):
            sent = {
                "content": files[file],
                "headers": {"Content-Type": media_type.replace("*/*", "text/plain")},
            }
    url = operation["path"].format(**values["path"])
    return server.http.request(operation["method"], url, params=values["query"], **sent)


def example_in(content, title):
    for media_type, media in content.items():
        if title in media.get("examples", {}):
            return media_type, media["examples"][title]["value"]
    return None, None


def prepare(server, name, folder):
    """Do what happens between the examples."""
    client = server.client
    if name == "backend_logs":
        wait_until(lambda: server.http.get("/api/v1/backends/sentiment/logs").json()["lines"])
    elif name == "read_job":
        client.job("review-17", wait=True)
    elif name == "replace_policy":
        server.add(folder(example_models.sentiment("third")))
    elif name == "cancel_operation":
        stuck = example_models.sentiment("stuck") | {
            "handler.py": "import time\ntime.sleep(600)\nclass Model: ..."
        }
        client.switch("sentiment", server.add(folder(stuck), "stuck"), wait=False)


@pytest.mark.slow
def test_a_server_answers_each_example_as_shown(served, faults, folder):
    described = operations(served.http.get("/openapi.json").json())
    found = []
    for name, examples in EXAMPLES.items():
        operation = described[name]
        prepare(served, name, folder)
        for title in (example.name for example in examples):
            reply = send_example(served, operation, title)
            assert str(reply.status_code) == next(iter(operation["responses"])), (name, title, reply.text)
            real_type = reply.headers["Content-Type"].partition(";")[0]
            media = answers_of(operation)[real_type]
            shown_type, shown = example_in(answers_of(operation), title)
            if shown_type is None:
                continue
            assert real_type == shown_type, (name, title)
            real = reply.json() if real_type == "application/json" else reply.text
            wrong = faults(media, real)
            if real_type == "text/event-stream":
                wrong += untruths(events_in(shown), events_in(real))
            elif isinstance(real, str):
                wrong += [f"it lacks {line!r}" for line in shown.splitlines() if line not in real]
            else:
                wrong += untruths(shown, real)
            found += [f"{name}, {title}: {each}" for each in wrong]
    assert not found, "\n".join(found)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("name", "body", "key"),
    [
        ("create_completion", {"prompt": "a", "logprobs": 1}, "text_offset"),
        ("create_chat_completion", {"logprobs": True, "top_logprobs": 1}, "top_logprobs"),
        (
            "create_chat_completion",
            {"tools": [{"function": {"name": "f"}}], "tool_choice": "required"},
            "arguments",
        ),
    ],
)
def test_the_optional_parts_of_generated_text_are_as_described(
    served, document, faults, name, body, key, streams
):
    operation = operations(document)[name]
    if "prompt" not in body:
        body = body | {"messages": [{"role": "user", "content": "a"}]}
    if streams:
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
    reply = served.http.post(operation["path"], json=body)
    assert (key in reply.text, "cached_tokens" in reply.text) == (True, True), reply.text
    media = answers_of(operation)["text/event-stream" if streams else "application/json"]
    assert faults(media, reply.text if streams else reply.json()) == []
