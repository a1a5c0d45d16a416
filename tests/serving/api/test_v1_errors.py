"""An error on a /v1 route names the key that the caller sent, in `param` and in the message."""

import json

import pytest

CHAT, COMPLETE, ENGINE = "/v1/chat/completions", "/v1/completions", "/v1/engines/b/completions"
EMBED, RERANK, DECIDE, DECIDE_MANY = "/v1/embeddings", "/v1/rerank", "/v1/systemone", "/v1/decision/batches"
QUESTIONS = {"q": {"type": "noul", "instructions": "Is it?"}}
GOOD = {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "logprobs": True},
    COMPLETE: {"prompt": "a"},
    ENGINE: {"prompt": "a"},
    EMBED: {"input": "a"},
    RERANK: {"query": "a", "documents": ["a"]},
    DECIDE: {"state": "a", "questions": QUESTIONS},
    DECIDE_MANY: {"states": [{"id": 1, "state": "a"}], "questions": QUESTIONS},
}
SAMPLING = {
    "model": [5, ["b"]],
    "max_tokens": [1.5, "many", True],
    "max_completion_tokens": [1.5, "many", True],
    "min_tokens": [1.5, True],
    "ignore_eos": ["often"],
    "min_p": ["least"],
    "response_format": ["json", []],
    "temperature": ["hot", [1]],
    "top_p": ["most"],
    "top_k": [0.5],
    "seed": [0.5, "x"],
    "stop": [5, ["a", 5], {}],
    "frequency_penalty": ["x"],
    "presence_penalty": ["x"],
    "repetition_penalty": ["x"],
    "logit_bias": [{"1": "x"}, [1]],
    "n": [0, 129, "x"],
    "stream": ["often"],
    "stream_options": [5],
}
COMPLETING = {"prompt": [5, {}, []], "suffix": [5], "echo": ["x"], "logprobs": [True], "best_of": [2]}
CHATTING = {
    "messages": ["a", ["a"]],
    "logprobs": [5],
    "top_logprobs": ["x"],
    "tools": [{}, [5]],
    "tool_choice": [5],
    "parallel_tool_calls": ["often"],
    "chat_template_kwargs": [5],
    "functions": [[{"name": "f"}]],
}
BAD_FOR_ANY_MODEL = {
    CHAT: SAMPLING | CHATTING,
    COMPLETE: SAMPLING | COMPLETING,
    ENGINE: SAMPLING | COMPLETING,
    EMBED: {
        "model": [5],
        "input": [5, {}, [], [{}]],
        "encoding_format": ["hex", 5],
        "dimensions": [1.5, True],
        "input_type": [5],
        "truncate": ["END"],
    },
    RERANK: {
        "model": [5],
        "query": [5, None],
        "documents": ["a", []],
        "top_n": [0, "x"],
        "return_documents": ["x"],
        "truncate": ["END"],
    },
    DECIDE: {"model": [5], "state": [5, None], "questions": [{}, [], {"q": 5}]},
    DECIDE_MANY: {
        "model": [5],
        "states": [[], "a", [5], [{"id": [], "state": "a"}], [{"id": 1}], 2 * [{"id": 1, "state": "a"}]],
        "questions": [{}, {"q": 5}],
    },
}
# Refuses as its option says.
FUSSY = """
    from modelbay import InputError

    class Model:
        def predict(self, items, contexts):
            options = contexts[0].options
            return [InputError(options["message"], param=options["param"]) for _ in items]
"""


def refusal(server, path, body):
    reply = server.http.post(path, json=GOOD[path] | body)
    assert reply.status_code == (422 if path in (DECIDE, DECIDE_MANY) else 400), (path, body, reply.text)
    return reply.json()["error"]["param"], reply.json()["error"]["message"]


def misreported(server, path, values_by_key):
    """The refusals that do not name their key, or one item under it."""
    streams = ({}, {"stream": True}) if "completions" in path else ({},)
    found = []
    for key, values in values_by_key.items():
        for body in (stream | {key: value} for value in values for stream in streams):
            param, message = refusal(server, path, body)
            names_it = message.startswith((f'"{key}"', f"{key}:", f"{key}[", f"{key}."))
            if str(param).partition("[")[0] != key or not names_it:
                found.append((key, str(body)[:80], param, message))
    return found


@pytest.fixture
def fussy(server, folder, name):
    def start(task, param, message, **settings):
        declared = {"task": task, "options": {"param": param, "message": message}}
        version = server.add(folder({"handler.py": FUSSY, "model.yaml": json.dumps(declared)}), name)
        server.client.start("b", version, **settings)

    return start


@pytest.mark.parametrize("path", BAD_FOR_ANY_MODEL)
def test_a_value_that_no_model_takes_is_refused_by_its_key(server, fussy, path):
    described = server.http.get("/openapi.json").json()["paths"][path.replace("/b/", "/{engine}/")]
    keys = described["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert keys.keys() <= BAD_FOR_ANY_MODEL[path].keys()
    if path == EMBED:  # It looks at the items once it has found the model.
        fussy("embedding", None, "")
    assert misreported(server, path, BAD_FOR_ANY_MODEL[path]) == []


def test_the_message_gives_the_place_and_every_form_that_is_allowed(server):
    assert refusal(server, COMPLETE, {"stop": 5}) == (
        "stop",
        "stop: Input should be a valid string, or Input should be a valid list",
    )
    assert refusal(server, COMPLETE, {"stop": ["a", 5]}) == (
        "stop",
        "stop[1]: Input should be a valid string",
    )
    assert refusal(server, DECIDE_MANY, {"states": [{"id": 1}]}) == (
        "states",
        "states[0].state: Field required",
    )
    assert (
        refusal(server, CHAT, {"stream_options": {"include_usage": 5}})[0] == "stream_options.include_usage"
    )
    assert refusal(server, CHAT, {"temprature": 1}) == (
        "temprature",
        'unknown key "temprature"; did you mean "temperature"?',
    )


def test_a_models_refusal_is_reported_under_the_callers_key(server, fussy):
    fussy("text-generation", "max_tokens", '"max_tokens" is too many', max_queue=3)
    for stream in (False, True):
        for key in ("max_tokens", "max_completion_tokens"):
            body = {"max_tokens": 5, key: 9, "stream": stream}
            assert refusal(server, CHAT, body) == (key, f'"{key}" is too many')
    assert refusal(server, COMPLETE, {"prompt": ["a", "b"], "max_tokens": 9}) == (
        "max_tokens",
        '"max_tokens" is too many (for prompt[0])',
    )
    # The caller did not send it.
    assert refusal(server, COMPLETE, {}) == ("prompt", 'prompt: "max_tokens" is too many')

    native = server.http.post("/api/v1/backends/b/predict?max_tokens=9", json={"inputs": ["a"]}).json()[
        "error"
    ]
    assert (native["param"], native["message"]) == ("inputs[0]", 'inputs[0]: "max_tokens" is too many')

    for key, value in {"n": 4, "prompt": ["a"] * 4}.items():
        error = server.http.post(COMPLETE, json={key: value}).json()["error"]
        assert (error["code"], error["param"], error["message"].partition(":")[0]) == ("too_large", key, key)


@pytest.mark.parametrize(
    ("task", "param", "path", "body", "key"),
    [
        ("text-generation", "logprobs", CHAT, {"top_logprobs": 2}, "top_logprobs"),
        ("text-generation", "logprobs", CHAT, {}, "logprobs"),
        ("rerank", "query", RERANK, {}, "query"),
        ("decision", "questions", DECIDE_MANY, {}, "questions"),
        ("decision", 5, DECIDE, {}, "questions"),
    ],
)
def test_a_message_that_names_no_key_gets_one(server, fussy, task, param, path, body, key):
    fussy(task, param, "not so")
    assert refusal(server, path, body) == (key, f"{key}: not so")


def test_a_handler_gets_tools_and_response_format_only_if_it_says_that_it_follows_them(server, folder, name):
    handler = """
    class Model:
        capabilities = ("tools",)

        def predict(self, items, contexts):
            [tool] = contexts[0].parameters["tools"]
            return [{"text": "", "tool_calls": [{"name": tool["function"]["name"], "arguments": "{}"}]}]
    """
    version = server.add(folder({"handler.py": handler, "model.yaml": "task: text-generation"}), name)
    server.client.start("b", version)
    assert refusal(server, CHAT, {"response_format": {"type": "json_object"}})[0] == "response_format"
    body = GOOD[CHAT] | {"tools": [{"function": {"name": "f"}}], "response_format": {"type": "text"}}
    [choice] = server.http.post(CHAT, json=body).json()["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]) == ("tool_calls", {"name": "f", "arguments": "{}"})
    assert (
        '"function":{"name":"f","arguments":"{}"}'
        in server.http.post(CHAT, json=body | {"stream": True}).text
    )


def test_a_handler_judges_ranges_for_itself(server, fussy):
    fussy("text-generation", None, "it was asked")
    assert refusal(server, CHAT, {"max_tokens": -1, "top_logprobs": 50})[1] == "messages: it was asked"


def test_the_parameter_is_renamed_anywhere_in_the_message(server, fussy):
    fussy("text-generation", "max_tokens", "the prompt is long and max_tokens is over options.max_tokens")
    assert refusal(server, CHAT, {"max_completion_tokens": 9})[1] == (
        "max_completion_tokens: the prompt is long and max_completion_tokens is over options.max_tokens"
    )


def test_preprocess_can_name_the_parameter_too(server, folder, name):
    preprocess = """
    def preprocess(item, context):
        raise InputError('"dimensions" must be even', param="dimensions")
    """
    version = server.add(folder({"handler.py": FUSSY + preprocess, "model.yaml": "task: embedding"}), name)
    server.client.start("b", version)
    assert refusal(server, EMBED, {"input": ["a"], "dimensions": 3}) == (
        "dimensions",
        '"dimensions" must be even',
    )


@pytest.mark.slow
def test_what_only_a_real_model_can_judge_is_refused_by_its_key(server, tmp_path):
    from tests.backends.language_models import causal
    from tests.backends.tiny_models import save, tiny, word_tokenizer

    long, wrong = "a " * 2000, []
    causal(tmp_path / "writer")
    server.client.start("b", server.add(tmp_path / "writer"))
    generating = {
        "max_tokens": [-1, 1024, 10**30],
        "max_completion_tokens": [-1, 1024],
        "temperature": [-0.1, 100.1],
        "top_p": [-0.1, 1.1],
        "top_k": [-2],
        "min_p": [-0.1, 1.1],
        "min_tokens": [-1, 2000],
        "response_format": [
            {},
            {"type": "yaml"},
            {"type": "json_schema"},
            {"type": "json_object", "schema": {}},
            {"type": "json_schema", "json_schema": {"schema": {"not": {}}}},
        ],
        "stop": [["a"] * 65],
        "frequency_penalty": [-2.1, 2.1],
        "presence_penalty": [-2.1, 2.1],
        "repetition_penalty": [0, 101],
        "logit_bias": [{"1": 101}, {"1": -101}, {"262": 1}, {"-1": 1}, {"word": 1}],
    }
    prompts = [long, [262], [-1], [1, "a"], ["a", long], [[1], [262]], [None], [1.5], [{}]]
    wrong += misreported(server, COMPLETE, generating | {"prompt": prompts, "logprobs": [-1, 21]})
    messages = [
        {"role": "tool", "content": "a"},
        {"role": "user"},
        {"content": 5},
        {"role": "user", "content": long},
    ]
    chatting = {"messages": [[], *([each] for each in messages)], "top_logprobs": [-1, 21]}
    function = {"type": "function", "function": {"name": "f"}}
    chatting["tools"] = [[{}], [{"type": "custom"}], [function] * 2, [{"function": {"name": '"'}}]]
    chatting["tool_choice"] = ["any", "required", function, {}]
    chatting["chat_template_kwargs"] = [{"chat_template": "x"}]
    wrong += misreported(server, CHAT, generating | chatting)
    limits = {"temperature": 100, "top_p": 0, "top_k": -1, "top_logprobs": 20, "stop": ["z"] * 64}
    limits |= {"frequency_penalty": -2, "presence_penalty": 2, "repetition_penalty": 0.01, "max_tokens": 1}
    assert server.http.post(CHAT, json=GOOD[CHAT] | limits | {"logit_bias": {"261": -100}}).is_success
    server.client.stop("b")

    server.client.start("b", "writer", options={"task": "decision"})
    questions = [
        {"q": each} for each in ({"type": "box"}, {"type": "noul"}, {"type": "score", "criteria": []})
    ]
    wrong += misreported(server, DECIDE, {"questions": questions, "state": [long]})
    wrong += misreported(
        server, DECIDE_MANY, {"questions": questions, "states": [[{"id": 1, "state": long}]]}
    )
    server.client.stop("b")

    server.client.start("b", server.add(save(tmp_path / "embedder", tiny("BertModel"), word_tokenizer())))
    inputs = [[1, 2], ["a", None], "data:image/png;base64,AAAA"]
    wrong += misreported(
        server, EMBED, {"dimensions": [0, -1, 1000, 10**30], "input_type": ["qeury"], "input": inputs}
    )
    assert refusal(server, EMBED, {"input": ["a", long], "truncate": False})[0] == "input[1]"
    server.client.stop("b")

    reranker = tiny("BertForSequenceClassification", num_labels=1)
    server.client.start("b", server.add(save(tmp_path / "reranker", reranker, word_tokenizer())))
    wrong += misreported(server, RERANK, {"documents": [[5], ["a", None], [{"title": "a"}]]})
    assert not wrong, "\n".join(map(str, wrong))
