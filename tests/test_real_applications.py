"""What applications ask of a chat model, through the OpenAI client and LangChain.

A 135M model chooses tools poorly, so the calls that a model chooses for itself come from a scripted one.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import transformers
from PIL import Image, ImageDraw

from tests.backends.image_text_models import MESSAGE_PARTS, as_openai, generated
from tests.backends.language.schemas import DIGIT, SCHEMAS, record, response_format, tool
from tests.backends.language_models import causal
from tests.fakes import parrot
from tests.packages import python, with_torchvision
from tests.servers import environment

pytestmark = pytest.mark.slow

SMOL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ADD = tool("add", record(a=DIGIT, b=DIGIT), description="Adds two digits.")


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome", "Oslo"]


class Weather(pydantic.BaseModel):
    """Look up the weather in a city."""

    city: City
    days: int = pydantic.Field(ge=1, le=7)


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture
def langchain(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("LANGSMITH_", "LANGCHAIN_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="b", base_url=f"{server.url}/v1", api_key="none", temperature=0, max_retries=0)


def user(text):
    return {"role": "user", "content": text}


def complete(client, stream, **asked):
    """The first choice, as the client puts it together."""
    if not stream:
        return client.chat.completions.create(model="b", **asked).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="b", stream=True, **asked):
        state.handle_chunk(chunk)
    return state.get_final_completion().choices[0]


@pytest.mark.parametrize("engine", ["torch", "openvino"])
def test_a_hundred_sampled_answers_all_validate(server, client, engine):
    server.client.start("b", server.add(SMOL), threads=1, options={"engine": engine})

    def check(number):
        schema = [*SCHEMAS.values()][number % 10]
        asked = {"messages": [user("Make up an example in JSON.")], "temperature": 1.2, "max_tokens": 200}
        choice = complete(client, number >= 50, response_format=response_format(schema), **asked)
        assert choice.finish_reason == "stop"
        jsonschema.validate(
            json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker()
        )
        return choice.message.content

    with ThreadPoolExecutor(25) as pool:
        answers = [*pool.map(check, range(100))]
    assert len(set(answers)) > 50


def test_a_real_model_answers_in_a_schema_and_runs_a_forced_tool_loop(server, client, langchain):
    server.client.start("b", server.add(SMOL), threads=1)
    question = "What is the capital of France?"
    parsed = client.chat.completions.parse(
        model="b", messages=[user(question)], response_format=City, temperature=0
    )
    assert parsed.choices[0].message.parsed == City(name="Paris")
    with pytest.raises(openai.BadRequestError, match='"uniqueItems"') as refusal:
        complete(client, True, messages=[user("a")], response_format=response_format({"uniqueItems": True}))
    assert refusal.value.param == "response_format"

    messages = [user("What is 2 plus 3?")]
    asked = {"messages": messages, "tools": [ADD], "temperature": 0, "max_tokens": 60}
    called = complete(client, False, tool_choice="required", **asked)
    [call] = called.message.tool_calls
    assert (called.finish_reason, called.message.content, call.function.name) == ("tool_calls", None, "add")
    arguments = json.loads(call.function.arguments)
    jsonschema.validate(arguments, ADD["function"]["parameters"])
    messages += [
        called.message,
        {"role": "tool", "tool_call_id": call.id, "content": str(sum(arguments.values()))},
    ]
    last = complete(client, True, tool_choice="none", **asked)
    assert (bool(last.message.content), last.message.tool_calls) == (True, None)

    for method in ("json_schema", "function_calling"):
        assert isinstance(
            langchain.with_structured_output(Weather, method=method).invoke("Rain in Oslo?"), Weather
        )
    [call] = langchain.bind_tools([Weather], tool_choice="Weather").invoke("Rain in Oslo?").tool_calls
    assert (call["name"], Weather(**call["args"]).days in range(1, 8)) == ("Weather", True)


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_a_scripted_model_chooses_its_tools(server, client, langchain, tmp_path):
    causal(tmp_path / "m", max_position_embeddings=4096)
    server.client.start("b", server.add(parrot.add_to(tmp_path / "m")))
    # Each result holds what the model is to say next.
    replies = {3: "", 7: parrot.script(tagged("add", a=3, b=7)), 10: parrot.script("It is 10.")}
    first = parrot.script("Two sums." + tagged("add", a=1, b=2) + tagged("add", a=3, b=4))
    for stream in (False, True):
        messages, turns, ids = [user(first)], [], set()
        for _ in range(3):
            choice = complete(client, stream, messages=messages, tools=[ADD])
            messages.append(choice.message)
            sums = []
            for call in choice.message.tool_calls or ():
                sums.append(sum(json.loads(call.function.arguments).values()))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": replies[sums[-1]]})
                ids.add(call.id)
            turns.append((choice.message.content or None, sums, choice.finish_reason))
        assert turns == [
            ("Two sums.", [3, 7], "tool_calls"),
            (None, [10], "tool_calls"),
            ("It is 10.", [], "stop"),
        ]
        assert len(ids) == 3

    bound, arguments = langchain.bind_tools([Weather]), {"city": {"name": "Rome"}, "days": 2}
    messages = [user(parrot.script(tagged("Weather", **arguments)))]
    streamed, *chunks = bound.stream(messages)
    message = sum(chunks, streamed)
    [call] = message.tool_calls
    assert (call["name"], call["args"], len(chunks) > 10) == ("Weather", arguments, True)
    result = {"role": "tool", "tool_call_id": call["id"], "content": parrot.script("Sunny.")}
    assert bound.invoke([*messages, message, result]).content == "Sunny."


def test_smolvlm_answers_as_generate_does(server, client):
    server.client.start("b", server.add(f"hf:{SMOL_VLM}"))
    assert client.models.retrieve("b").modalities == ["text", "image"]
    sign = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(sign).text((40, 10), "STOP 42", fill="red", font_size=100)
    parts = [sign, "What does the sign say?"]
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype="float32")
    length, tokens = generated(model, processor, parts, 12)

    asked = {"model": "b", "messages": as_openai(parts), "temperature": 0, "max_tokens": 12}
    reply = client.chat.completions.create(**asked)
    text = reply.choices[0].message.content
    assert (text, reply.usage.prompt_tokens) == (processor.decode(tokens, skip_special_tokens=True), length)
    assert "42" in text
    again = client.chat.completions.create(**asked)
    assert again.choices[0].message.content == text
    assert again.usage.prompt_tokens_details.cached_tokens >= length - 16


BY_GENERATE = """
import json, sys
from tests.backends.image_text_models import MESSAGE_PARTS, generated, image_text
model, processor = image_text(sys.argv[1], sys.argv[2])
answers = [generated(model, processor, parts, 12)[1] for parts in MESSAGE_PARTS]
print(json.dumps([[token for token in answer if token] for answer in answers]))
"""


def test_families_whose_processors_need_torchvision(launch, tmp_path):
    packages = with_torchvision(tmp_path / "packages", "num2words")
    server = launch(PYTHONPATH=str(packages))
    for family, packed in {"qwen2_vl": False, "smolvlm": True}.items():
        saving = {"cwd": Path(__file__).parents[1], "env": environment(PYTHONPATH=str(packages))}
        expected = json.loads(python("-c", BY_GENERATE, str(tmp_path / family), family, **saving))
        server.client.start(family, server.add(tmp_path / family))
        assert server.client.backend(family)["facts"]["packed"] == packed
        body = {
            "inputs": [*map(as_openai, MESSAGE_PARTS)],
            "parameters": {"temperature": 0, "max_tokens": 12, "token_ids": True},
        }
        outputs = server.http.post(f"/api/v1/backends/{family}/predict", json=body).json()["outputs"]
        assert [output["token_ids"] for output in outputs] == expected
