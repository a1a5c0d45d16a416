"""OpenAI's transcription and translation routes."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from backends.messages import Item
from serving.api.openai import subtitles
from serving.api.openai.audio_forms import AudioForm, TranscriptionForm, read_form
from serving.api.openai.common import decoded, find
from serving.api.openai.event_stream import event_stream, send_events
from serving.api.predict import new_request
from serving.api.request import HttpRequest
from serving.api.response import Response, json_response
from serving.api.routing import Routes
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.pool.request import Answer, Piece, Request
from serving.service import Service

routes = Routes()

_TASK = "automatic-speech-recognition"

Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class SpeechSegment(Struct, kw_only=True):
    """OpenAI's clients require every field. The defaults stand in for figures that a model does not have."""

    id: int = 0
    seek: int = 0
    start: Seconds
    end: Seconds
    text: str
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float | None = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float | None = 0.0


class SpeechWord(Struct):
    word: str
    start: Seconds
    end: Seconds


class _Output(Struct):
    """A speech model's output, or a piece of it."""

    text: str
    language: str | None = None
    duration: Seconds | None = None
    segments: list[SpeechSegment] | None = None
    words: list[SpeechWord] | None = None


class AudioUsage(Struct, kw_only=True):
    type: str = "duration"
    seconds: int


class Transcription(Struct, kw_only=True):
    """The fields from `task` to `words` are only in verbose_json."""

    text: str
    task: str | UnsetType = UNSET
    language: str | UnsetType = UNSET
    duration: float | UnsetType = UNSET
    segments: list[SpeechSegment] | UnsetType = UNSET
    words: list[SpeechWord] | UnsetType = UNSET
    usage: AudioUsage | UnsetType = UNSET
    model: str
    model_version: str


def _described(form: type[AudioForm], *media_types: str) -> dict[str, Any]:
    texts = dict.fromkeys(("text/plain", "text/vtt", *media_types), str)
    return {
        "takes": {"multipart/form-data": form.described},
        "gives": {"application/json": Transcription, **texts},
    }


@routes(
    "POST",
    "/v1/audio/transcriptions",
    access="predict",
    described=_described(TranscriptionForm, "text/event-stream"),
)
async def create_transcription(service: Service, http: HttpRequest) -> Response | None:
    """Write down the speech in a sound file."""
    form, sound = await read_form(http, TranscriptionForm)
    backend = await find(service, http, form.model, _TASK)
    request = _request(http, backend, form, sound, form.parameters())
    if form.stream:
        await _TextStream(http).run(backend, request)
        return None
    answer = await backend.predict(request)
    return await compute(answer.size, _response, answer, form, backend.id, "transcribe")


@routes("POST", "/v1/audio/translations", access="predict", described=_described(AudioForm))
async def create_translation(service: Service, http: HttpRequest) -> Response:
    """Translate the speech in a sound file into English text."""
    form, sound = await read_form(http, AudioForm)
    backend = await find(service, http, form.model, _TASK)
    if not (await backend.learn_description()).facts.get("translates"):
        message = (
            f'"{backend.id}" cannot translate; use a multilingual Whisper model, or /v1/audio/transcriptions'
        )
        raise ModelbayError("invalid_input", message, "model")
    request = _request(http, backend, form, sound, form.parameters() | {"task": "translate"})
    answer = await backend.predict(request)
    return await compute(answer.size, _response, answer, form, backend.id, "translate")


def _request(
    http: HttpRequest, backend: Backend, form: AudioForm, sound: bytes, parameters: dict[str, Any]
) -> Request:
    request = new_request(http, backend, [Item(sound, is_json=False)], parameters, False, "file")
    request.output_type = _Output
    request.keys = form.sent_keys()
    return request


def _response(answer: Answer, form: AudioForm, model: str, task: str) -> Response:
    output = decoded(answer.outcomes[0], _Output)
    text = output.text.strip()
    match form.response_format:
        case "text":
            return _text_response(b"text/plain", f"{text}\n")
        case "srt":
            return _text_response(b"text/plain", subtitles.srt(_segments(output)))
        case "vtt":
            return _text_response(b"text/vtt", subtitles.vtt(_segments(output)))

    reply = Transcription(text=text, model=model, model_version=answer.version.manifest.ref)
    if "audio_seconds" in answer.usage:
        reply.usage = AudioUsage(seconds=answer.usage["audio_seconds"])
    if form.response_format == "verbose_json":
        _add_details(reply, output, form.granularities(), task)
    return json_response(reply)


def _text_response(media_type: bytes, text: str) -> Response:
    return Response(200, [(b"content-type", media_type + b"; charset=utf-8")], [text.encode()])


def _add_details(reply: Transcription, output: _Output, granularities: list[str], task: str) -> None:
    if "segment" in granularities:
        reply.segments = [replace(segment, id=index) for index, segment in enumerate(_segments(output))]
    if "word" in granularities:
        if output.words is None:
            message = 'this model\'s output has no "words"; leave timestamp_granularities out'
            raise ModelbayError("invalid_input", message, "timestamp_granularities")
        reply.words = output.words
    reply.task = task
    reply.language = "english" if task == "translate" else output.language or "unknown"
    if output.duration is None:
        ends = [segment.end for segment in output.segments or ()] + [word.end for word in output.words or ()]
        reply.duration = max(ends, default=0.0)
    else:
        reply.duration = output.duration


def _segments(output: _Output) -> list[SpeechSegment]:
    if output.segments is None:
        message = 'this model\'s output has no "segments"; use the response_format json or text'
        raise ModelbayError("invalid_input", message, "response_format")
    return output.segments


class _TextStream:
    """Sends one request's text as server-sent events. It belongs to that request's task."""

    def __init__(self, http: HttpRequest) -> None:
        self._http = http
        self._sent = ""
        self._held_space = ""
        """Space at the end of the text so far. It is sent only if more text follows."""

    async def run(self, backend: Backend, request: Request) -> None:
        request.on_pieces = self._send_pieces
        async with event_stream(self._http):
            answer = await backend.predict(request)
            text = decoded(answer.outcomes[0], _Output).text.strip()
            await self._send_delta(text[len(self._sent) :])  # All of it, from a model that does not stream.
            done = {"type": "transcript.text.done", "text": text, "model": backend.id}
            await send_events(self._http, [done | {"model_version": answer.version.manifest.ref}])

    async def _send_pieces(self, pieces: Sequence[Piece]) -> None:
        for piece in pieces:
            text = self._held_space + decoded(piece.outcome, _Output).text
            if not self._sent:
                text = text.lstrip()
            delta = text.rstrip()
            self._held_space = text[len(delta) :]
            await self._send_delta(delta)

    async def _send_delta(self, delta: str) -> None:
        if delta:
            self._sent += delta
            await send_events(self._http, [{"type": "transcript.text.delta", "delta": delta}])
