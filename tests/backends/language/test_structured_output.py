"""Constrained decoding, on tiny models with random weights, which would never write JSON by themselves."""

import json

import jsonschema
import pytest

from backends.language.generation.runner import Generator
from tests.backends.language.schemas import DIGIT, SCHEMAS, WORD, record, response_format
from tests.backends.language.steps import call, run
from tests.backends.language_models import causal, greedy, llama_like
from tests.backends.tiny_models import save, tiny, word_tokenizer
from tests.fakes import parrot

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "hello"}]
STRING = {"type": "string"}


@pytest.fixture
def model(load, tmp_path):
    causal(tmp_path / "m")
    return load(tmp_path / "m")


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("engine", ["torch", "openvino"])
def test_constrained_answers_validate_and_share_a_batch_with_a_free_one(load, tmp_path, engine):
    own, tokenizer = llama_like(tmp_path / "m")
    model = load(tmp_path / "m", engine=engine)
    schemas = [*SCHEMAS.values()] * 2
    calls = [
        call(number, HELLO, response_format=response_format(schema), seed=number, max_tokens=150)
        for number, schema in enumerate(schemas)
    ]
    results = run(model, {0: calls, 3: [call(99, "free", temperature=0, max_tokens=8)]})
    for number, schema in enumerate(schemas):
        streamed, output, _ = results[number]
        assert (streamed, output["finish_reason"]) == (output["text"], "stop")
        validate(streamed, schema)
    _, free, last_step = results[99]
    assert free["text"] == greedy(own, tokenizer, tokenizer.encode("free"), 8)
    assert last_step < 12


def test_nothing_but_max_tokens_cuts_an_answer_short(load, tmp_path):
    own, _ = causal(tmp_path / "m")
    own.generation_config.update(no_repeat_ngram_size=1, forced_eos_token_id=0, stop_strings=[":"])
    own.save_pretrained(tmp_path / "m")
    model, schema = load(tmp_path / "m"), record(aaa={"const": "aaa"})
    settings = {"response_format": response_format(schema), "stop": ['"'], "logit_bias": {"0": 100}}
    whole = {"text": '{"aaa": "aaa"}', "finish_reason": "stop"}
    assert model(HELLO, max_tokens=14, **settings) == whole
    assert model(HELLO, min_tokens=30, ignore_eos=True, **settings) == whole
    assert model(HELLO, max_tokens=5, **settings) == {"text": '{"aaa', "finish_reason": "length"}


def test_a_value_that_could_go_on_ends_at_the_end_token(model):
    output = model("n=", response_format=response_format({"type": "integer"}), logit_bias={"0": 100}, seed=1)
    assert (type(json.loads(output["text"])), output["finish_reason"]) == (int, "stop")


DATE = {"type": "string", "format": "date"}
UUID = "0c0ffee0-0000-4000-8000-000000000000"
OPEN = record(a=DIGIT) | {"additionalProperties": True}


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "object"}, '{"a": [1.5, null, {"é": "😀\\n"}]}', ["[]", '{"a":  1}', "{'a': 1}"]),
        (DATE, '"2024-02-29"', ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"', '"2023-04-31"']),
        (DATE | {"format": "date-time"}, '"2000-02-29T23:59:59Z"', ['"2001-01-01T12:00:60Z"']),
        (OPEN, '{"a": 1, "b": "x"}', ['{"a": 1, "a": "x"}']),
        (STRING, '"\\u00e9\\ud83d\\ude00"', ['"\\ud83d"']),
        ({"enum": ["a\x1bb"]}, '"a\\u001bb"', ['"ab"']),
        (STRING | {"pattern": '^[^"]+$'}, '"ab"', ['"a\\"b"']),
        (STRING | {"pattern": r"^[^\\]+$"}, '"ab"', ['"a\\\\b"']),
        (STRING | {"format": "uuid4"}, f'"{UUID}"', [f'"{UUID.replace("4", "1")}"']),
        (STRING | {"format": "password"}, '"any"', ["1"]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.5", ["0", "0.0"]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, "-1.25", ["-1"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "1700000000000000001", ["1.5"]),
        (record(a=DIGIT), '{"a": 1}', ['{"a": 1, "b": 2}']),
        ({"allOf": [record(a=DIGIT), record(b=DIGIT)]}, '{"a": 1, "b": 2}', ['{"a": 1}']),
        (record(a=DIGIT) | {"anyOf": [record(b=DIGIT)]}, '{"a": 1, "b": 2}', ['{"a": 1}']),
        (record(a=DIGIT) | {"required": ["a", "z"]}, '{"a": 1, "z": []}', ['{"a": 1}']),
        ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": False}, "[[], [[]]]", ["[1]"]),
        (record(**{"not": DIGIT, "format": WORD}), '{"not": 1, "format": "x"}', ["{}"]),
    ],
)
def test_what_a_model_may_write(model, monkeypatch, schema, allowed, forbidden):
    def answer(text):
        settings = {"response_format": response_format(schema), "temperature": 0, "max_tokens": 50}
        return model(parrot.script(text), **settings)["text"]

    monkeypatch.setattr(Generator, "_run", parrot.run)
    assert answer(allowed) == allowed
    assert [text for text in forbidden if answer(text) == text] == []


def test_an_answer_that_slips_through_the_grammar_is_an_error(model, monkeypatch):
    monkeypatch.setattr(Generator, "_run", parrot.run)
    prompt = parrot.script('{"a": 1, "\\u0061": "x"}')
    [outcome] = model.outcomes([prompt], response_format=response_format(OPEN), temperature=0)
    assert ("breaks its schema" in outcome.error, outcome.callers_fault) == (True, False)


def test_an_ordinary_token_that_ends_free_text_does_not_end_json(load, tmp_path, monkeypatch):
    own, tokenizer = causal(tmp_path / "m")
    own.generation_config.eos_token_id = [0, *tokenizer.encode(".")]
    own.save_pretrained(tmp_path / "m")
    model = load(tmp_path / "m")
    monkeypatch.setattr(Generator, "_run", parrot.run)
    assert model(parrot.script('"x.y"'), response_format=response_format(STRING))["text"] == '"x.y"'


def test_json_object_gives_any_object(model, monkeypatch):
    monkeypatch.setattr(Generator, "_run", parrot.run)
    output = model(parrot.script('{"any": ["thing"]} and more'), response_format={"type": "json_object"})
    assert output == {"text": '{"any": ["thing"]}', "finish_reason": "stop"}


def test_a_schema_that_cannot_be_followed_is_refused_by_its_keyword(model):
    cases = {
        '"uniqueItems" at #/properties/a~1b': record(**{"a/b": {"type": "array", "uniqueItems": True}}),
        '"not" at #/$defs/x': {"$ref": "#/$defs/x", "$defs": {"x": {"not": STRING}}},
        '"if" at #/anyOf/1': {"anyOf": [STRING, {"if": STRING, "then": STRING}]},
        '"format" at #/items': {"type": "array", "items": STRING | {"format": "colour"}},
        '"pattern" at #': STRING | {"pattern": "(?=a)"},
        '"oneOf" at #/properties/a': record(a={"oneOf": [STRING, WORD]}),
        '"$ref" at #/properties/a': record(a={"$ref": "#/$defs/absent"}),
        '"$ref" at # ': {"$ref": "other.json"},
        '"type" at #': {"type": "text"},
        '"minProperties" at #': {"type": "object", "minProperties": 2},
        '"contains" at #': {"x-guidance": {"lenient": True}, "contains": STRING},
        "minimum (3) is greater than maximum (1)": {"type": "integer", "minimum": 3, "maximum": 1},
        "at `$.required`": STRING | {"required": "a"},
        "nothing satisfies it": {"$ref": "#"},
        "the limit is 100,000": STRING | {"description": "x" * 100_000},
        "2,002 subschemas": {"anyOf": [{}] * 2001},
        "subschemas, and the limit is 2,000": {
            "$defs": {"wide": {"anyOf": [{}] * 300}},
            "anyOf": [{"$ref": "#/$defs/wide", "required": ["a"]}] * 10,
        },
        '"enum" at # cannot be followed: a whole number beyond': {"enum": [1, [2**53 + 1]]},
        "not valid at #/title": STRING | {"title": 5},
        "2,003 subschemas": {"required": [*map(str, range(2001))], "properties": {"a": True}},
    }
    for cause, schema in cases.items():
        [outcome] = model.outcomes([HELLO], response_format=response_format(schema))
        assert (outcome.callers_fault, outcome.param) == (True, "response_format")
        assert cause in outcome.error


def test_a_grammar_that_fails_midway_fails_alone(model):
    dead_end = response_format(record(a={"$ref": "#/properties/a"}))
    calls = [call(0, HELLO, response_format=dead_end), call(1, "a", ignore_eos=True, max_tokens=12)]
    outcomes = model.stepper.step(calls, [])
    while model.stepper.is_busy:
        outcomes += model.stepper.step([], [])
    failed, free = (outcome for outcome in outcomes if not outcome.partial)
    assert (failed.callers_fault, failed.param) == (True, "response_format")
    assert (free.error, free.usage["output_tokens"]) == (None, 12)


def test_a_tokenizer_of_whole_words_cannot_be_constrained(load, tmp_path):
    model = load(save(tmp_path / "m", tiny("LlamaForCausalLM"), word_tokenizer()))
    assert "need a tokenizer that can spell" in model.refusal("a", response_format={"type": "json_object"})
