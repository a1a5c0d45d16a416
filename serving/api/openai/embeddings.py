"""OpenAI's embeddings route, and rerank."""

import base64
import struct
from typing import Any, ClassVar, Literal

from msgspec import UNSET, Raw, Struct, UnsetType
from pydantic import Field

from serving.api.openai.common import Compatible, Whole, find, one_or_several, outputs, request_for
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.pool.request import Answer
from serving.service import Service

routes = Routes()


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int
    truncated_inputs: int
    """How many inputs were too long, and were cut."""


def _usage(answer: Answer) -> Usage:
    usage = answer.usage
    return Usage(usage["input_tokens"], usage["input_tokens"], usage["truncated_inputs"])


class Embed(Compatible):
    input: str | list[Any] = Field(union_mode="left_to_right")
    """A text, a picture as a data: URL, or a list of those."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    """Cut each vector to this length, and normalise it again."""
    input_type: str | None = None
    """The name of one of the model's own prompts, such as query."""
    truncate: bool = True


class Embedding(Struct, kw_only=True):
    object: str = "embedding"
    index: int
    embedding: Any


class Embeddings(Struct, kw_only=True):
    object: str = "list"
    data: list[Embedding]
    model: str
    model_version: str
    usage: Usage


@routes("POST", "/v1/embeddings", access="predict", holds_thread=True, direct=True)
def create_embeddings(service: Service, body: Embed) -> Embeddings:
    """Embed texts or pictures."""
    backend = find(service, body.model, "embedding")
    values, listed = one_or_several(body.input, "input")
    if any(isinstance(each, dict) for each in values):
        raise ModelbayError(
            "invalid_input", '"input" takes texts, or pictures as data: URLs, not objects', "input"
        )
    parameters = body.chosen("dimensions", "input_type", "truncate")
    request = request_for(
        backend, values, parameters, "input", listed=listed, gives=list[float], keys=body.sent_keys()
    )
    answer = backend.predict(request)
    vectors = zip(outputs(answer, list[float]), answer.outcomes, strict=True)
    encoded = (
        _base64(each) if body.encoding_format == "base64" else Raw(raw.output) for each, raw in vectors
    )
    data = [Embedding(index=index, embedding=each) for index, each in enumerate(encoded)]
    return Embeddings(
        data=data, model=backend.id, model_version=answer.version.manifest.ref, usage=_usage(answer)
    )


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


class Rerank(Compatible):
    neutral: ClassVar = {"max_chunks_per_doc": (), "rank_fields": (["text"],)}

    query: str
    documents: list[Any] = Field(min_length=1)
    """Texts, or objects with a `text`."""
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False
    truncate: bool = True


class Ranked(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] | UnsetType = UNSET


class Ranking(Struct):
    results: list[Ranked]
    model: str
    model_version: str
    usage: Usage


@routes("POST", "/v1/rerank", access="predict", holds_thread=True, direct=True)
def rerank(service: Service, body: Rerank) -> Ranking:
    """Order documents by how well each answers a query, best first."""
    backend = find(service, body.model, "rerank")
    texts = [each.get("text") if isinstance(each, dict) else each for each in body.documents]
    pairs = ({"query": body.query, "document": text} for text in texts)
    keys = body.sent_keys(document="documents")
    request = request_for(
        backend, pairs, body.chosen("truncate"), "documents", listed=True, gives=float, keys=keys
    )
    answer = backend.predict(request)
    results = [
        Ranked(index, score, {"text": str(texts[index])} if body.return_documents else UNSET)
        for index, score in enumerate(outputs(answer, float))
    ]
    results.sort(key=lambda each: -each.relevance_score)
    return Ranking(results[: body.top_n], backend.id, answer.version.manifest.ref, _usage(answer))
