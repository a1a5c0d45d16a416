"""Tool calls: forced ones from random weights, and chosen ones from a scripted model."""

import json

import jsonschema
import pytest
from tokenizers import AddedToken

from backends.language.generation.runner import Generator
from tests.backends.language.schemas import DIGIT, SCHEMAS, record, response_format, tool
from tests.backends.language.steps import call
from tests.backends.language_models import TEMPLATE, causal
from tests.fakes import parrot

pytestmark = pytest.mark.slow

STRING = {"type": "string"}
TOOLS = [
    tool("weather", record(city=STRING), description="Says it."),
    tool("add", record(a=DIGIT)),
    tool("now"),
]
HELLO = [{"role": "user", "content": "hello"}]
LOOP = [
    {"role": "user", "content": "Q"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "x", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}},
            {"id": "y", "type": "function", "function": {"name": "now", "arguments": ""}},
        ],
    },
    {"role": "tool", "tool_call_id": "y", "content": "noon"},
    {"role": "tool", "tool_call_id": "x", "content": [{"type": "text", "text": "two"}]},
]


def template_with_tools(call):
    return (
        "{% for t in tools or [] %}[{{ t.function.name }}: {{ t.function.description }}]{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{% if m.name %}{{ m.name }}={% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<end>{% endfor %}<assistant>"
    )


TAGGED = template_with_tools("<tool_call>\n{{ c.function | tojson }}\n</tool_call>")
OWN = template_with_tools("<|call|>{{ c.function.name }}:{{ c.function.arguments | tojson }}<|done|>")
DECLARED = {
    "start_anchor": "<assistant>",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"<\|call\|>(?P<name>\w+):",
            "close": "<|done|>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"content": "text"},
    },
}


def tagged(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.fixture
def chat_model(load, tmp_path):
    def make(template=TEMPLATE, tokens=(), declared=None):
        own, tokenizer = causal(tmp_path / "m", template=template, max_position_embeddings=9000)
        tokenizer.add_tokens([*tokens])
        tokenizer.response_template = declared
        own.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        own.save_pretrained(tmp_path / "m")
        tokenizer.save_pretrained(tmp_path / "m")
        return load(tmp_path / "m")

    return make


@pytest.fixture
def says(monkeypatch):
    """Has a model say a text. Gives its output's text, calls and reason, once the stream has agreed."""
    monkeypatch.setattr(Generator, "_run", parrot.run)

    def say(model, text, **parameters):
        messages = [{"role": "user", "content": parrot.script(text)}]
        output = streamed(
            model, messages, **{"tools": TOOLS, "temperature": 0, "max_tokens": 250} | parameters
        )
        calls = [(each["name"], each["arguments"]) for each in output.get("tool_calls", ())]
        return output["text"], calls, output["finish_reason"]

    return say


def streamed(model, messages, **parameters):
    outcomes = model.stepper.step([call(0, messages, **parameters)], [])
    while model.stepper.is_busy:
        outcomes += model.stepper.step([], [])
    assert outcomes[-1].error is None
    *pieces, output = (json.loads(outcome.output) for outcome in outcomes)
    calls = []
    for part in (part for piece in pieces for part in piece.get("tool_calls", ())):
        if "name" in part:
            calls.append(part)
        else:
            calls[part["index"]]["arguments"] += part["arguments"]
    assert ("".join(piece["text"] for piece in pieces), calls) == (
        output["text"],
        output.get("tool_calls", []),
    )
    return output


def prompt_of(model, messages, **parameters):
    entries = model(messages, echo=True, logprobs=0, max_tokens=0, **parameters)["logprobs"]
    return "".join(entry["token"] for entry in entries)


def test_forced_calls_validate_with_a_template_that_knows_no_tools(chat_model):
    model = chat_model()
    schemas = {name: schema for name, schema in SCHEMAS.items() if schema.get("type") != "array"}
    tools = [tool(name, schema) for name, schema in schemas.items()]
    choices = [{"type": "function", "function": {"name": name}} for name in ("union", "references")]
    choices.append({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": choices[:1]}})
    names = []
    for seed, choice in enumerate([*choices, "required"]):
        output = streamed(
            model, HELLO, tools=tools[-3:], tool_choice=choice, parallel_tool_calls=False, seed=seed
        )
        [made] = output["tool_calls"]
        jsonschema.validate(json.loads(made["arguments"]), schemas[made["name"]])
        assert (output["text"], output["finish_reason"]) == ("", "tool_calls")
        names.append(made["name"])
    assert names[:3] == ["union", "references", "union"]


@pytest.mark.parametrize(
    "tokens",
    [
        [],
        ["<tool_call>", "</tool_call>"],
        [AddedToken(tag, special=True) for tag in ("<tool_call>", "</tool_call>")],
        [">\n", '"}}'],
    ],
    ids=["spelled", "added", "special", "tokens that cross the parts"],
)
def test_calls_in_tags_are_read(chat_model, says, tokens):
    model = chat_model(TAGGED, tokens)
    assert model.pipeline.runner.facts["tool_format"] == "tool_call"
    calls = [("weather", '{"city": "} é😀 \\"{\\n"}'), ("add", '{"a": 2}'), ("now", "{}")]
    text = "Let me see.\n" + "\n".join(tagged(*each) for each in calls)
    assert says(model, text) == ("Let me see.\n", calls, "tool_calls")
    assert says(model, text, parallel_tool_calls=False) == ("Let me see.\n", calls[:1], "tool_calls")
    assert says(model, "No <tool is needed <tool_") == ("No <tool is needed <tool_", [], "stop")


def test_a_chosen_call_is_held_to_its_schema_if_that_is_strict(chat_model, says):
    model, strict = chat_model(), [tool("add", record(a=DIGIT), strict=True)]
    assert says(model, tagged("add", '{"a": x}'), tools=strict) == ("", [("add", '{"a": 0}')], "tool_calls")
    no_arguments = [tool("now", {"type": "object", "properties": {}, "title": "Now"}, strict=True)]
    assert says(model, tagged("now", '{"a": 1}'), tools=no_arguments)[1] == [("now", "{}")]
    assert says(model, tagged("adx", '{"a": 1}')) == ("", [("add", '{"a": 1}')], "tool_calls")


def test_other_chosen_calls_keep_the_arguments_as_they_are_written(chat_model, says):
    model, calls = chat_model(), [("f", '{"query": "\\u00e9", "limit": [1]}')]
    properties = {"limit": {"type": "array", "uniqueItems": True}, "query": STRING}
    schema = {"type": ["object", "null"], "properties": properties, "required": ["query"]}
    assert says(model, tagged(*calls[0]), tools=[tool("f", schema)]) == ("", calls, "tool_calls")
    refusal = 'for f, the schema\'s "uniqueItems" at #/properties/limit'
    assert refusal in model.refusal(HELLO, tools=[tool("f", schema, strict=True)])
    assert refusal in model.refusal(HELLO, tools=[tool("f", schema)], tool_choice="required")


@pytest.mark.parametrize("tokens", [[], ["<tool_call>", '{"', "{ "]])
def test_no_call_is_made_up(chat_model, says, tokens):
    model, call, now = chat_model(tokens=tokens), tagged("now", "{}"), [("now", "{}")]
    for text in ("With <tool_call> tags, I call.", "It is <tool_call>\n", f"<think>Or {call}?</think>No."):
        assert says(model, text) == (text, [], "stop")
    assert says(model, f"A <think> tag. {call}") == ("A <think> tag. ", now, "tool_calls")
    assert says(model, f"<think>Yes.</think>{call}") == ("<think>Yes.</think>", now, "tool_calls")
    assert says(model, f"{call}\nAnd then {call}\n") == ("And then ", now * 2, "tool_calls")
    assert says(model, f"{call}\n{call}\nDone. {call}", tool_choice="required") == ("", now * 2, "tool_calls")
    assert says(model, call, tool_choice="none") == (call, [], "stop")


def test_a_template_may_open_the_reasoning(chat_model, says):
    text = f"Or {tagged('now', '{}')}?</think>No."
    assert says(chat_model(TAGGED + "<think>"), text) == (text, [], "stop")


def test_stop_strings_and_max_tokens_beside_calls(chat_model, says):
    model, calls = chat_model(), [("weather", '{"city": "</tool_call> STOP"}')]
    assert says(model, "a STOP " + tagged("now", "{}"), stop="STOP") == ("a ", [], "stop")
    assert says(model, tagged(*calls[0]), stop=["STOP", '{"name!']) == ("", calls, "tool_calls")
    assert says(model, tagged(*calls[0]), max_tokens=49) == ("", [("weather", '{"ci')], "length")


def test_with_a_response_format_the_answer_is_calls_or_json(chat_model, says):
    model, as_json = chat_model(), response_format(record(a=DIGIT))
    assert says(model, tagged("now", "{}"), response_format=as_json) == ("", [("now", "{}")], "tool_calls")
    assert says(model, '{"a": 7}', response_format=as_json) == ('{"a": 7}', [], "stop")


def test_a_declared_format_is_read(chat_model, says):
    model = chat_model(OWN, [AddedToken(tag, special=True) for tag in ("<|call|>", "<|done|>")], DECLARED)
    assert model.pipeline.runner.facts["tool_format"] == "own"
    text = '<think>Hm.</think> So:<|call|>weather:{"city":"é"}<|done|><|call|>now:{}<|done|>'
    calls = [("weather", '{"city": "é"}'), ("now", "{}")]
    assert says(model, text) == ("So:", calls, "tool_calls")
    assert says(model, text, parallel_tool_calls=False) == ("So:", calls[:1], "tool_calls")
    assert says(model, "Just text.") == ("Just text.", [], "stop")
    broken = "So:<|call|>add:{oops}<|done|> then"
    assert says(model, broken) == (broken, [], "stop")
    for call_text in ("other:{}", "add:5", 'add:{"a": NaN}'):
        unusable = f"So:<|call|>{call_text}<|done|>"
        assert says(model, unusable) == (unusable, [], "stop")
    assert says(model, "<|call|>add:{}", max_tokens=6) == ("<|call|>add:{", [], "length")
    thinking = [{"role": "user", "content": parrot.script(text)}]
    assert model(thinking, tools=TOOLS, temperature=0)["reasoning_content"] == "Hm."


def test_a_template_that_knows_tools_writes_them_itself(chat_model):
    assert prompt_of(chat_model(OWN, declared=DECLARED), LOOP, tools=TOOLS) == (
        '[weather: Says it.][add: ][now: ]<user>Q<end><assistant><|call|>add:{"a": 1}<|done|>'
        "<|call|>now:{}<|done|><end><tool>now=noon<end><tool>add=two<end><assistant>"
    )


NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' }}" + TEMPLATE


@pytest.mark.parametrize(
    ("template", "start"),
    [(TEMPLATE, "<system>You can"), (NO_SYSTEM, "<user>You can"), (OWN, "<system>You can")],
    ids=["no tools", "no system turn", "a form that is not declared"],
)
def test_other_templates_get_instructions_and_plain_turns(chat_model, template, start):
    model = chat_model(template)
    assert model.pipeline.runner.facts["tool_format"] == "prompted"
    calls = tagged("add", '{"a": 1}') + "\n" + tagged("now", "{}")
    results = "<tool_response>\nnoon\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    history = f"Q<end><assistant>{calls}<end><user>{results}<end><assistant>"
    prompt = prompt_of(model, LOOP, tools=TOOLS)
    assert (prompt.startswith(start), prompt.endswith(history), "Says it." in prompt) == (True, True, True)
    assert prompt_of(model, LOOP, tools=TOOLS, tool_choice="none") == f"<user>{history}"


def test_bad_tools_and_histories_are_the_callers_fault(chat_model):
    model = chat_model()
    misspelt = {"type": "function", "function": {"name": "wether"}}
    wide = [tool(name, {"anyOf": [{}] * 1000}) for name in "ab"]
    cases = [
        ('did you mean "weather"', HELLO, {"tools": TOOLS, "tool_choice": misspelt}),
        ('"tool_choice" needs "tools"', HELLO, {"tool_choice": "required"}),
        ("two tools are called now", HELLO, {"tools": [tool("now")] * 2}),
        ('must have "type": "object"', HELLO, {"tools": [tool("f", STRING, strict=True)]}),
        ("more than 2,000 subschemas", HELLO, {"tools": wide, "tool_choice": "required"}),
        ("ASCII letters, digits or _.:/- (in tools[0].function)", HELLO, {"tools": [tool('a"b')]}),
        ("a list of at most 128 values", HELLO, {"tools": [tool(f"f{n}") for n in range(129)]}),
        ('"tools" needs "messages"', "a prompt", {"tools": TOOLS}),
        ('"tool_call_id" of an earlier', [*HELLO, LOOP[2]], {}),
        ("only an assistant message", [LOOP[1] | {"role": "user"}], {}),
        ("old form", [{"role": "function", "content": "a"}], {}),
    ]
    for cause, item, parameters in cases:
        assert cause in model.refusal(item, **parameters)
