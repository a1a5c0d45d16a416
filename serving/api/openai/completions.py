"""OpenAI's completions and chat routes, and the routes that FauxPilot's editor plugins call."""

import time
from typing import Any, ClassVar, Literal

from msgspec import Struct
from pydantic import Field

from serving.api.openai.common import (
    Compatible,
    WholeNumber,
    find,
    one_or_several,
    over_max_queue,
    request_for,
)
from serving.api.openai.transcript import ChatTranscript, Text, Transcript
from serving.api.request import HttpRequest
from serving.api.response import Response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.service import Service
from settings.checking import Record

routes = Routes()

_LENGTH = ("max_tokens", "min_tokens", "ignore_eos", "stop")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", "logit_bias")
_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_NEED_CAPABILITY = ("response_format", "tools")  # A handler that does not know them would ignore them.
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_GENERATES: dict[str, Any] = {
    "access": "predict",
    "described": {"gives": {"application/json": dict, "text/event-stream": str}},
}
_TOKEN_SECONDS = 24 * 3600


class StreamOptions(Record):
    include_usage: bool | None = None
    """End with a chunk that has the token counts."""
    include_obfuscation: Literal[False, True] | None = None
    """Ignored."""


class _Generate(Compatible):
    # The model checks ranges: a handler may give a meaning to values that transformers' models refuse.
    max_tokens: WholeNumber | None = None
    """Default: 16 for a completion, and the backend's option `max_tokens` for chat."""
    max_completion_tokens: WholeNumber | None = None
    """Takes the place of `max_tokens`."""
    min_tokens: WholeNumber | None = None
    """Before this many, no end token or stop string ends the text."""
    ignore_eos: bool | None = None
    """Go on past end tokens."""
    temperature: float | None = None
    """0 is greedy. The sampling's defaults are the model's own."""
    top_p: float | None = None
    """Sample from the likeliest tokens whose probabilities add up to this."""
    top_k: int | None = None
    """Sample from this many of the likeliest tokens."""
    min_p: float | None = None
    """Leave out tokens that are less likely than this share of the likeliest."""
    seed: int | None = None
    """The same seed gives the same text."""
    stop: str | list[str] | None = None
    """Strings that end the text, and are left out of it."""
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    """What to add to a token's logit, by its id."""
    response_format: dict[str, Any] | None = None
    """Its `type` is text, json_object, or json_schema with `json_schema.schema`."""
    n: int = Field(default=1, ge=1, le=128)
    """How many choices to make for each prompt."""
    stream: bool = False
    """Answer with server-sent events, as the text is made."""
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def parameters(self) -> dict[str, Any]:
        """For the model. It gets nothing that was not asked for, as it may refuse a name that it lacks."""
        parameters = self.chosen(*_LENGTH, *_SAMPLING, *_PENALTIES)
        if self.max_completion_tokens is not None:
            parameters["max_tokens"] = self.max_completion_tokens
        if self.response_format not in (None, {"type": "text"}):
            parameters["response_format"] = self.response_format
        return parameters


class Complete(_Generate):
    neutral: ClassVar = {"best_of": (1,)}
    ignored: ClassVar = ("user", "extra", "nwo")  # The last two come from editor plugins.

    prompt: str | list[Any] = Field(default="", union_mode="left_to_right")
    """A text or its token ids, or a list of those."""
    suffix: str = ""
    """The text after the gap, for a model that fills in the middle."""
    echo: bool = False
    """Begin the text with the prompt."""
    logprobs: WholeNumber | None = None
    """Give each token's log probability, with this many alternatives."""


class Chat(_Generate):
    neutral: ClassVar = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }
    ignored: ClassVar = (
        *("user", "metadata", "safety_identifier", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    )

    messages: list[dict[str, Any]] = Field(fail_fast=True)
    logprobs: bool = False
    """Give each token's log probability."""
    top_logprobs: int = 0
    """How many alternatives to give for each token."""
    tools: list[dict[str, Any]] = Field(default=[], fail_fast=True)
    """The functions that the model may call."""
    tool_choice: str | dict[str, Any] | None = None
    """auto, none, required, one function, or allowed_tools."""
    parallel_tool_calls: bool | None = None
    """False ends the answer after one call."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the model's chat template, such as enable_thinking."""


class EditorToken(Struct):
    token: str
    expires_at: int
    refresh_in: int


@routes("POST", "/v1/completions", **_GENERATES)
async def create_completion(service: Service, http: HttpRequest, body: Complete) -> Response | None:
    """Continue a text."""
    values, _ = one_or_several(body.prompt, "prompt")
    prompts = [{"prompt": prompt, "suffix": body.suffix} for prompt in values]
    parameters = {"max_tokens": 16} | body.parameters() | body.chosen("echo", "logprobs")
    return await _generate(service, http, body, prompts, parameters, Transcript)


@routes("POST", "/v1/chat/completions", **_GENERATES)
async def create_chat_completion(service: Service, http: HttpRequest, body: Chat) -> Response | None:
    """Answer a conversation, through the model's chat template."""
    parameters = body.parameters() | body.chosen("chat_template_kwargs")
    if body.tools:
        parameters |= body.chosen(*_TOOLS)
    elif body.tool_choice not in (None, "none", "auto"):
        raise ModelbayError("invalid_input", '"tool_choice" needs "tools"', "tool_choice")
    if body.logprobs:
        parameters["logprobs"] = body.top_logprobs
    elif body.top_logprobs:
        raise ModelbayError("invalid_input", '"top_logprobs" needs "logprobs": true', "top_logprobs")
    return await _generate(service, http, body, [{"messages": body.messages}], parameters, ChatTranscript)


@routes("POST", "/v1/engines/<engine>/completions", **_GENERATES)
async def create_engine_completion(
    service: Service, http: HttpRequest, engine: str, body: Complete
) -> Response | None:
    """Completions, with the model in the path."""
    model = (
        body.model
        if not service.named(engine, http.caller) and service.named(body.model or "", http.caller)
        else engine
    )
    return await create_completion(service, http, body.model_copy(update={"model": model}))


@routes("GET", "/copilot_internal/v2/token", access="open")
async def editor_token(service: Service, http: HttpRequest) -> EditorToken:
    """A placeholder that editor plugins ask for. It opens nothing."""
    return EditorToken("placeholder", int(time.time()) + _TOKEN_SECONDS, _TOKEN_SECONDS // 2)


async def _generate(
    service: Service,
    http: HttpRequest,
    body: _Generate,
    prompts: list[dict[str, Any]],
    parameters: dict[str, Any],
    transcript_type: type[Transcript],
) -> Response | None:
    backend = await find(service, http, body.model, "text-generation")
    for key in _NEED_CAPABILITY:
        if key in parameters and key not in (await backend.learn_description()).facts.get("capabilities", ()):
            raise ModelbayError("invalid_input", f'"{key}" is not supported by this model; leave it out', key)
    values = (prompt | {"choice": choice} for prompt in prompts for choice in range(body.n))
    field = "messages" if isinstance(body, Chat) else "prompt"
    listed = len(prompts) > 1 and body.n == 1
    if len(prompts) <= backend.settings.max_queue < len(prompts) * body.n:
        raise over_max_queue(backend, "n")
    keys = body.sent_keys(max_tokens="max_completion_tokens", logprobs="top_logprobs")
    request = await request_for(
        http, backend, values, parameters, field, listed=listed, output_type=Text, keys=keys
    )
    transcript = transcript_type(request.id, backend.id, body.n)
    if not body.stream:
        answer = await backend.predict(request)
        request.budget.charge(answer.size)  # For the same text in OpenAI's form.
        return await compute(answer.size, transcript.whole, answer)
    await transcript.stream(http, backend, request, with_usage=bool(body.stream_options.include_usage))
    return None
