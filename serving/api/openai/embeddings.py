"""OpenAI's embeddings route, and rerank."""

import base64
import struct
from typing import Any, ClassVar, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from backends.messages import Description
from serving.api.openai.common import Compatible, WholeNumber, find, one_or_several, outputs, request_for
from serving.api.request import HttpRequest
from serving.api.response import JsonSplicer, Response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.pool.request import Answer
from serving.service import Service

routes = Routes()

_MODALITIES = ("text", "image", "audio", "video")


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int
    truncated_inputs: int
    """How many inputs were too long, and were cut."""


def _usage(answer: Answer) -> Usage:
    usage = answer.usage
    return Usage(usage["input_tokens"], usage["input_tokens"], usage["truncated_inputs"])


class Embed(Compatible):
    input: str | list[Any] | dict[str, Any] = Field(union_mode="left_to_right")
    """A text, a file as a data: URL, an object with some of text, image, audio and video, or a list."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: WholeNumber | None = None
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


@routes(
    "POST",
    "/v1/embeddings",
    access="predict",
    direct=True,
    described={"gives": {"application/json": Embeddings}},
)
async def create_embeddings(service: Service, http: HttpRequest, body: Embed) -> Response:
    """Embed texts, pictures, sounds, videos or mixes of them."""
    backend = await find(service, http, body.model, "embedding")
    if isinstance(body.input, dict):
        values, listed = [body.input], False
    else:
        values, listed = one_or_several(body.input, "input")
    if any(isinstance(value, dict) for value in values):
        _check_objects(values, await backend.learn_description())
    parameters = body.chosen("dimensions", "input_type", "truncate")
    request = await request_for(
        http,
        backend,
        values,
        parameters,
        "input",
        listed=listed,
        output_type=list[float],
        keys=body.sent_keys(),
    )
    answer = await backend.predict(request)
    if body.encoding_format == "base64":
        vectors = await compute(answer.size, _as_base64, answer)
        request.budget.charge(sum(map(len, vectors)))
    else:
        vectors = [outcome.output for outcome in answer.outcomes]

    splicer = JsonSplicer()
    data = [Embedding(index=index, embedding=splicer.raw(vector)) for index, vector in enumerate(vectors)]
    version = answer.version.manifest.ref
    return splicer.response(
        Embeddings(data=data, model=backend.id, model_version=version, usage=_usage(answer))
    )


def _check_objects(values: list[Any], description: Description) -> None:
    """Refuse objects that a model could mistake for its own input, such as named tensors."""
    if "modalities" not in description.facts:
        message = '"input" takes texts or data: URLs for this model, not objects'
        raise ModelbayError("invalid_input", message, "input")
    for value in values:
        if isinstance(value, dict) and not (value and value.keys() <= {*_MODALITIES}):
            message = f'"input" takes objects with some of the keys {", ".join(_MODALITIES)}, and no others'
            raise ModelbayError("invalid_input", message, "input")


def _as_base64(answer: Answer) -> list[bytes]:
    """Each vector's float32 bytes, as a JSON string."""
    packed = (struct.pack(f"<{len(vector)}f", *vector) for vector in outputs(answer, list[float]))
    return [b'"%b"' % base64.b64encode(vector) for vector in packed]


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


@routes("POST", "/v1/rerank", access="predict", direct=True)
async def rerank(service: Service, http: HttpRequest, body: Rerank) -> Ranking:
    """Order documents by how well each answers a query, best first."""
    backend = await find(service, http, body.model, "rerank")
    texts = [document.get("text") if isinstance(document, dict) else document for document in body.documents]
    pairs = ({"query": body.query, "document": text} for text in texts)
    keys = body.sent_keys(document="documents")
    request = await request_for(
        http, backend, pairs, body.chosen("truncate"), "documents", listed=True, output_type=float, keys=keys
    )
    answer = await backend.predict(request)
    results = [
        Ranked(index, score, {"text": str(texts[index])} if body.return_documents else UNSET)
        for index, score in enumerate(outputs(answer, float))
    ]
    results.sort(key=lambda result: -result.relevance_score)
    return Ranking(results[: body.top_n], backend.id, answer.version.manifest.ref, _usage(answer))
