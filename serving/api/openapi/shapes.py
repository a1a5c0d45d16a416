"""The shapes that the routes' own types leave open.

A route passes many values on unparsed, to be quick, or as only the model can check them. These types say what
such values hold. They are only described: nothing is validated with them.
"""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from backends.language.decision.questions import Choice, Content, Noul, Question, Score
from backends.language.generation.chat import messages, tools
from backends.language.generation.structured import response_format
from backends.plugins.runner import TensorSpec
from serving import schemas
from serving.api.batches import BatchRow, Inputs
from serving.api.failures import Failure
from serving.api.invocations import Invocation
from serving.api.manage.models import DistroChanges
from serving.api.openai import completions, decisions, embeddings
from serving.api.v2.tensor_messages import Infer, InferInput, InferOutput
from settings.backend import BackendSettings
from storage.audit import AuditEntry
from storage.database import Event

# Chat and completions


class TextPart(Struct, tag="text"):
    text: str


class ImagePart(Struct, tag="image_url"):
    """For a model whose `modalities` include image."""

    image_url: messages.ImageUrl | str
    """A data: URL. Nothing is fetched."""


class EarlierToolCall(messages.MessageToolCall):
    type: Literal["function"] = "function"


class TokenChance(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TokenChance):
    top_logprobs: list[TokenChance]
    """The likeliest tokens in its place, best first."""


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class CompletionLogprobs(Struct):
    """Each list has an entry for each token. The first token of an echoed prompt has null for its figures."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    """In a stream, only a call's first piece has it."""
    arguments: str
    """A JSON object as text, or the next piece of it."""


class ToolCall(Struct):
    id: str
    """Send it back as the `tool_call_id` of the message with the result."""
    type: Literal["function"]
    function: FunctionCall


class ToolCallDelta(Struct, kw_only=True):
    """Only a call's first piece has `id` and `type`."""

    index: int
    """The call that this piece belongs to."""
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    """Null if there are only tool calls."""
    reasoning_content: str | UnsetType = UNSET
    """What a reasoning model wrote before its answer."""
    tool_calls: list[ToolCall] | UnsetType = UNSET


class Delta(Struct, kw_only=True):
    """What to add to a choice's message. Only the first has `role`."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCallDelta] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str
    """stop, length or tool_calls."""


class ChatChunkChoice(Struct):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    """stop, length or tool_calls. Null until the choice's last chunk."""


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    """stop or length. In a stream, it is null until the choice's last chunk."""


class PromptTokensDetails(Struct):
    cached_tokens: int
    """Those that an earlier request had left in the cache."""


class CompletionUsage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | UnsetType = UNSET


class _Generated(Struct):
    id: str
    created: int
    """Seconds since 1970."""
    model: str
    """The backend's id."""
    model_version: str
    """The name:version that answered."""


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatCompletionChunk(_Generated):
    """The event `[DONE]` follows the last one."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: CompletionUsage | UnsetType = UNSET
    """With `stream_options.include_usage`, a last chunk has this and no choices."""


class Completion(_Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class CompletionChunk(_Generated):
    """The event `[DONE]` follows the last one."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage | UnsetType = UNSET
    """With `stream_options.include_usage`, a last chunk has this and no choices."""


# Embeddings, rerank and speech


class MixedInput(Struct):
    """Parts that are embedded together. Each file is a data: URL."""

    text: str | None = None
    image: str | None = None
    audio: str | None = None
    video: str | None = None


class Document(Struct):
    text: str


class TranscriptDelta(Struct, tag="transcript.text.delta"):
    delta: str


class TranscriptDone(Struct, tag="transcript.text.done"):
    """The last event, with the whole text."""

    text: str
    model: str
    model_version: str


# Decisions


class ChoiceAnswer(Struct, tag="choice"):
    choice: str
    probabilities: dict[str, float]
    confidence: float
    """0 if all options are as likely, and 1 if one is certain."""


class NoulAnswer(Struct, tag="noul"):
    noul: float
    """The probability of yes."""


class ScoreAnswer(Struct, tag="score"):
    score: float
    """The mean level. The lowest is 0."""
    probabilities: dict[str, float]
    legend: dict[str, Content]
    """The criteria, by level."""
    confidence: float


# Backends and tables


class Facts(Struct):
    """What the loaded model says of itself. These are the usual keys; a runtime may add its own."""

    engine: str | UnsetType = UNSET
    engine_reason: str | UnsetType = UNSET
    max_model_len: int | UnsetType | None = UNSET
    """The most tokens in a request."""
    dimensions: int | UnsetType = UNSET
    """The length of an embedding."""
    modalities: list[str] | UnsetType = UNSET
    """Which of text, image, audio and video it takes."""
    capabilities: list[str] | UnsetType = UNSET
    """Which of `response_format` and `tools` it takes."""
    warnings: list[str] | UnsetType = UNSET
    """What it warned of when it loaded."""


class InputSpec(Struct):
    name: str
    dtype: str | None
    shape: list[int | str] | None
    """A name stands for an axis of any size. Null if unknown."""
    required: bool
    alias: str | UnsetType = UNSET
    """Another name that it is taken under."""


class SplitFrame(Struct, kw_only=True):
    """A table, as pandas writes it with `orient="split"`."""

    columns: list[str | int] | UnsetType = UNSET
    data: list[Any]
    """The rows. Each is a list with a value for each column."""
    index: list[str | int] | UnsetType = UNSET
    """Ignored."""


def _described(kind: Any, description: str) -> Any:
    return Annotated[kind, Meta(description=description)]


_ANSWERS = dict[str, ChoiceAnswer | NoulAnswer | ScoreAnswer]
_PARAMETERS = _described(dict[str, Any] | None, "Options for the model, such as top_k.")

FIELDS: dict[type, dict[str, Any]] = {
    completions.Complete: {
        "prompt": (str, list[int], list[str | list[int]]),
        "response_format": response_format.ResponseFormat | None,
    },
    completions.Chat: {
        "messages": list[messages.Message],
        "tools": list[tools.Tool],
        "tool_choice": (
            {"type": "string", "enum": ["auto", "none", "required"]},
            tools.NamedTool | tools.AllowedTools | None,
        ),
        "response_format": response_format.ResponseFormat | None,
    },
    messages.Message: {
        "role": Literal["system", "developer", "user", "assistant", "tool"],
        "content": _described(str | list[TextPart | ImagePart] | None, "Null only beside `tool_calls`."),
        "tool_calls": _described(list[EarlierToolCall] | None, "Those that an assistant made."),
        "tool_call_id": _described(str | None, "For the role tool: the call that this is the result of."),
        "function_call": _described(None, "Not served. Use `tool_calls`."),
    },
    tools.Function: {
        "parameters": _described(dict[str, Any] | None, "The JSON Schema of its arguments."),
        "strict": _described(bool | None, "Hold the arguments to the schema, even if no call is forced."),
    },
    embeddings.Embed: {"input": str | MixedInput | list[str | MixedInput]},
    embeddings.Embedding: {"embedding": _described(list[float] | str, "As base64, it is float32 bytes.")},
    embeddings.Rerank: {"documents": list[str | Document]},
    decisions.Decide: {"questions": dict[str, Question]},
    decisions.DecideMany: {"questions": dict[str, Question]},
    decisions.Decision: {"answers": _ANSWERS},
    decisions.Result: {"answers": _ANSWERS},
    schemas.Backend: {
        "settings": BackendSettings,
        "given_settings": BackendSettings,
        "inputs": list[TensorSpec],
        "outputs": list[TensorSpec],
        "facts": Facts,
    },
    Inputs: {"inputs": list[InputSpec]},
    BatchRow: {"parameters": _PARAMETERS},
    Event: {"report": schemas.Report | None},
    AuditEntry: {"report": schemas.Report | None},
    DistroChanges: {
        "threshold": float | list[float] | dict[str, float] | None,
        "mapping": list[str] | dict[str, str] | None,
        "metadata": dict[str, Any] | None,
    },
    Infer: {"parameters": dict[str, Any] | None},
    InferInput: {"data": _described(list[Any] | None, "The values in row-major order, flat or nested.")},
    InferOutput: {"data": _described(list[bool | float | str | None], "The values in row-major order.")},
    Invocation: {"dataframe_split": SplitFrame},
}
"""By class and field, what stands in the description in place of the annotation. A tuple is a choice."""

READ_BY_THE_MODEL = (
    *(messages.Message, tools.Tool, tools.NamedTool, tools.AllowedTools),
    *(response_format.TextFormat, response_format.JsonObjectFormat, response_format.JsonSchemaFormat),
    *(Choice, Noul, Score),
)
"""The route requires no key of these, as a bundle's own handler may do without. Those that the built-in
runtimes need are listed as `x-model-requires`."""

ANSWERS = {
    "create_chat_completion": ChatCompletion,
    "create_completion": Completion,
    "create_engine_completion": Completion,
}
"""By operation, the JSON answers that are built without a struct."""

EVENTS = {
    "create_chat_completion": (ChatCompletionChunk, Failure),
    "create_completion": (CompletionChunk, Failure),
    "create_engine_completion": (CompletionChunk, Failure),
    "create_transcription": (TranscriptDelta, TranscriptDone, Failure),
}
"""By operation, what the data of a server-sent event may be. A failure is a stream's last event."""
