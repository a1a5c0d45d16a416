"""Trained language models, through the OpenAI and TypeSafe clients, against transformers."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers
import typesafe_sdk

from tests.backends.gguf_files import write_gguf
from tests.backends.language_models import entailment_chances, greedy, letter_chances

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The capital of France is",
    "def add(a, b):",
    "Write 'café' in Japanese.",
    "One, two, three, " * 12,
]
STATE = "The parcel came broken, and nobody answers my mail."
DESK = {
    "type": "choice",
    "instructions": "Who handles it?",
    "criteria": {"shipping": "Deliveries", "sales": None},
}
FORTY = {
    f"q{number}": {"type": "noul", "instructions": f"Is it about item {number}?"} for number in range(40)
}


def own(repository, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(repository, dtype="float32"), transformers.AutoTokenizer.from_pretrained(
        repository
    )


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture
def typesafe(server):
    with typesafe_sdk.TypeSafeClient(
        base_url=server.url, api_key="none", timeout=120, compression="zstd"
    ) as opened:
        yield opened


@pytest.mark.parametrize(
    ("repository", "engine"), [("distilbert/distilgpt2", "auto"), (SMOL, "auto"), (SMOL, "openvino")]
)
def test_generation(server, client, repository, engine):
    server.client.start("b", server.add(f"hf:{repository}"), threads=1, options={"engine": engine})
    model, tokenizer = own(repository)

    def ids(prompt):
        if repository != SMOL:
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )["input_ids"]

    def ask(prompt, stream=False, **settings):
        if repository != SMOL:
            reply = client.completions.create(model="b", prompt=prompt, stream=stream, **settings)
            return "".join(each.choices[0].text for each in (reply if stream else [reply]))
        messages = [{"role": "user", "content": prompt}]
        reply = client.chat.completions.create(model="b", messages=messages, stream=stream, **settings)
        return (
            "".join(each.choices[0].delta.content for each in reply)
            if stream
            else reply.choices[0].message.content
        )

    cases = [(prompt, {"max_tokens": 6 + 3 * n, "temperature": 0}) for n, prompt in enumerate(PROMPTS)]
    expected = [greedy(model, tokenizer, ids(prompt), settings["max_tokens"]) for prompt, settings in cases]
    assert [ask(prompt, **settings) for prompt, settings in cases] == expected
    stop = expected[3][7:13]
    cases += [(PROMPTS[3], {"max_tokens": 15, "temperature": 0, "stop": [stop]})]
    expected += [expected[3].split(stop)[0]]
    seeded = [
        (PROMPTS[0], {"max_tokens": 8, "temperature": 1.5, "top_p": 0.95, "seed": seed}) for seed in range(3)
    ]
    cases, expected = cases + seeded, expected + [ask(prompt, **settings) for prompt, settings in seeded]
    assert len(set(expected[-3:])) == 3
    with ThreadPoolExecutor(16) as pool:
        mixed = [
            pool.submit(ask, prompt, stream, **settings)
            for stream in (False, True)
            for prompt, settings in cases
        ]
    assert [each.result() for each in mixed] == expected * 2
    assert max(map(int, server.client.backend("b")["batch_sizes"])) > 4

    endless = {"logit_bias": {str(model.generation_config.eos_token_id): -100}}
    with client.completions.create(model="b", prompt="Once", max_tokens=1000, stream=True, **endless) as long:
        short = client.completions.create(
            model="b", prompt=[PROMPTS[0], "Hi"], max_tokens=2, n=2, logprobs=1, **endless
        )
        # The short one is done, and the long one is still in the batch.
        assert server.client.predict("b", "Hi", parameters={"max_tokens": 1})["timing"]["batch_size"] == 2
        assert next(long).choices[0].finish_reason is None
    assert [(each.index, len(each.logprobs.tokens), each.finish_reason) for each in short.choices] == [
        (index, 2, "length") for index in range(4)
    ]
    assert (short.usage.prompt_tokens, short.usage.completion_tokens) == (
        len(tokenizer.encode(PROMPTS[0])) + 1,
        8,
    )
    with pytest.raises(openai.BadRequestError, match="has 1 tokens and max_tokens is 9000"):
        client.completions.create(model="b", prompt="Hi", max_tokens=9000)
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle"):
        client.completions.create(model="b", prompt="Hi", suffix="there")
    if repository == SMOL:
        assert_chat_stream_details(client, expected[0])


def test_a_backend_switches_to_a_quantised_gguf_file_and_reuses_a_conversation(server, client, tmp_path):
    model, tokenizer = own(SMOL)
    file = write_gguf(tmp_path / "m/Smol-Q8_0.gguf", model, tokenizer, "Q8_0") / "Smol-Q8_0.gguf"
    server.client.start("chat", server.add(f"hf:{SMOL}"), threads=1)
    server.client.switch("chat", server.add(file))
    assert server.client.backend("chat")["facts"]["engine"] == "openvino"
    messages = [
        {"role": "system", "content": "You answer questions about geography, in one short sentence. " * 6},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    first = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=30)
    assert ("Paris" in first.choices[0].message.content, first.choices[0].finish_reason) == (True, "stop")
    assert first.usage.prompt_tokens == len(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    messages += [
        first.choices[0].message.model_dump(include={"role", "content"}),
        {"role": "user", "content": "And Italy?"},
    ]
    second = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=30)
    rounded = transformers.AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype="float32"
    )
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert second.choices[0].message.content == greedy(rounded, tokenizer, ids, 30)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
    server.client.stop("chat")


def assert_chat_stream_details(client, text):
    asked = {"model": "b", "messages": [{"role": "user", "content": PROMPTS[0]}], "max_completion_tokens": 6}
    more = {"temperature": 0, "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(stream=True, **asked, **more)
    tokens = [
        entry for each in chunks if each.choices[0].logprobs for entry in each.choices[0].logprobs.content
    ]
    assert b"".join(bytes(each.bytes) for each in tokens).decode() == text
    assert all(each.logprob == each.top_logprobs[0].logprob > each.top_logprobs[1].logprob for each in tokens)
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage.completion_tokens) == (
        "assistant",
        [],
        6,
    )
    hints = {"prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}, "service_tier": "flex"}
    hints |= {"store": True, "prediction": {"type": "content", "content": "Rome"}, "tools": []}
    hinted = client.chat.completions.create(temperature=0, **hints, **asked)
    assert hinted.choices[0].message.content == text
    with pytest.raises(openai.BadRequestError, match="web_search_options"):
        client.chat.completions.create(web_search_options={}, **asked)


def test_decisions_by_a_causal_model(server, typesafe):
    server.client.start(
        "b", server.add(f"hf:{SMOL}"), threads=1, options={"task": "decision", "orderings": 1}
    )
    model, tokenizer = own(SMOL)
    impact = {"type": "score", "criteria": ["none", "some", "severe"]}
    reply = typesafe.system_one(STATE, {"desk": DESK, "impact": impact, **FORTY})
    desk, text = letter_chances(model, tokenizer, STATE, "Who handles it?", ["shipping: Deliveries", "sales"])
    levels, _ = letter_chances(model, tokenizer, STATE, "Which option fits best?", impact["criteria"])
    last, _ = letter_chances(model, tokenizer, STATE, "Is it about item 39?", ["Yes", "No"])
    assert [*reply.choices["desk"].probabilities.values()] == pytest.approx(desk, abs=1e-4)
    assert reply.scores["impact"].score == pytest.approx(levels[1] + 2 * levels[2], abs=1e-4)
    assert (len(reply.nouls), reply.nouls["q39"].noul) == (40, pytest.approx(last[0], abs=1e-4))
    assert len(reply.request_id) == 32
    assert [each.name for each in typesafe.models.list().models] == ["b"]

    states = [{"id": "first", "state": STATE}, {"id": 2, "state": {"ticket": "Please send a quote."}}]
    first, second = server.http.post(
        "/v1/decision/batches", json={"states": states, "questions": {"desk": DESK}}
    ).json()["results"]
    assert (first["id"], second["id"]) == ("first", 2)
    assert (first["prompt_sha256"], first["usage"]["input_tokens"]) == (
        hashlib.sha256(text.encode()).hexdigest(),
        len(tokenizer.encode(text)),
    )
    assert (
        server.output("b", {"state": STATE, "questions": {"desk": DESK}})["answers"]
        == first["answers"]
        != second["answers"]
    )
    options = [{"id": "shipping", "description": "Deliveries"}, {"id": "sales"}]
    decision = {"id": "desk", "state": STATE, "question": "Who handles it?", "options": options}
    decided = server.http.post("/decide", json=decision).json()
    assert [*decided["probabilities"].values()] == pytest.approx(desk, abs=1e-4)
    assert decided["prompt_sha256"] == first["prompt_sha256"]
    with pytest.raises(typesafe_sdk.TypeSafeUnprocessableEntityError, match="this model holds 8192"):
        typesafe.system_one("word " * 9000, {"desk": DESK})
    many = {"states": [{"id": number, "state": ""} for number in range(26)], "questions": FORTY}
    assert server.http.post("/v1/decision/batches", json=many).status_code == 422


def test_decisions_by_an_nli_model(server, typesafe):
    repository = "facebook/bart-large-mnli"
    server.client.start("b", server.add(f"hf:{repository}"), threads=1, options={"task": "decision"})
    reply = typesafe.system_one(STATE, {"desk": DESK, **FORTY})
    reference = (*own(repository, transformers.AutoModelForSequenceClassification), STATE)
    desk = entailment_chances(*reference, ["Who handles it? shipping: Deliveries.", "Who handles it? sales."])
    last = entailment_chances(*reference, ["Is it about item 39? Yes.", "Is it about item 39? No."])
    assert [*reply.choices["desk"].probabilities.values()] == pytest.approx(desk, abs=1e-4)
    assert (reply.choices["desk"].choice, reply.nouls["q39"].noul) == (
        "shipping",
        pytest.approx(last[0], abs=1e-4),
    )
