"""The audio routes' forms and formats, with a Python bundle that answers with the JSON in its file."""

import json

import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose

from tests import bundles
from tests.servers import Server

pytestmark = pytest.mark.slow

PATH = "/v1/audio/transcriptions"
BUNDLE = {
    "model.yaml": "task: automatic-speech-recognition",
    "handler.py": """
        import json

        class Model:
            def predict(self, items, contexts):
                return [
                    json.loads(item) or {"text": json.dumps(context.parameters)}
                    for item, context in zip(items, contexts)
                ]
    """,
}
TEXT = {"text": " Hello there. "}
TIMED = TEXT | {
    "segments": [{"start": 0, "end": 1, "text": " Hello"}, {"start": 1, "end": 2.5, "text": " there."}]
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("server"))
    running.client.start("b", running.add(bundles.write(tmp_path_factory.mktemp("bundle"), BUNDLE), "m"))
    yield running
    running.kill()
    assert "unexpected error" not in running.log


@pytest.fixture(scope="module")
def audio(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio


@pytest.fixture
def transcribe(audio):
    def create(output, model="whisper-1", **more):
        return audio.transcriptions.create(model=model, file=json.dumps(output).encode(), **more)

    return create


def test_a_bundle_that_gives_text_gets_the_route(transcribe):
    answer = Transcription.model_validate(transcribe(TEXT).to_dict())
    assert (answer.text, answer.model, answer.model_version) == ("Hello there.", "b", "m:1")
    assert transcribe(TEXT, response_format="text") == "Hello there.\n"
    delta, done = transcribe(TEXT, stream=True)
    assert (delta.type, delta.delta) == ("transcript.text.delta", "Hello there.")
    assert (done.type, done.text) == ("transcript.text.done", "Hello there.")


def test_a_bundle_that_gives_segments_gets_every_format(transcribe):
    assert transcribe(TIMED, response_format="srt").endswith("2\n00:00:01,000 --> 00:00:02,500\nthere.\n\n")
    assert transcribe(TIMED, response_format="vtt").startswith(
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.000\nHello"
    )
    verbose = TranscriptionVerbose.model_validate(transcribe(TIMED, response_format="verbose_json").to_dict())
    assert (verbose.duration, verbose.language) == (2.5, "unknown")
    assert [(each.id, each.text) for each in verbose.segments] == [(0, " Hello"), (1, " there.")]


def test_the_model_gets_only_what_asks_for_something(transcribe):
    assert transcribe(None, temperature=0, prompt="", chunking_strategy="auto").text == "{}"
    given = {"language": "no", "prompt": "123", "temperature": 0.5}
    assert json.loads(transcribe(None, **given).text) == given


@pytest.mark.parametrize(
    ("sent", "param"),
    [
        ({"temperature": 1.5}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"timestamp_granularities": ["word"], "response_format": "verbose_json"}, "timestamp_granularities"),
        ({"timestamp_granularities": ["day"], "response_format": "verbose_json"}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include"),
        ({"keywords": ["a"]}, "keywords"),
        ({"languages": ["en", "de"]}, "languages"),
        ({"known_speaker_names": ["a"]}, "known_speaker_names"),
        ({"chunking_strategy": {"type": "server_vad"}}, "chunking_strategy"),
        ({"extra_body": {"langauge": "en"}}, "langauge"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(transcribe, sent, param):
    with pytest.raises(openai.BadRequestError, match=param) as caught:
        transcribe(TEXT, **sent)
    assert caught.value.param == param


def test_a_model_that_does_not_translate_is_refused(audio):
    with pytest.raises(openai.BadRequestError, match="cannot translate") as caught:
        audio.translations.create(model="b", file=b"{}")
    assert caught.value.param == "model"


def test_an_unknown_model_and_a_wrong_output_have_their_errors(transcribe):
    with pytest.raises(openai.NotFoundError, match="choose from: b"):
        transcribe(TEXT, model="other")
    with pytest.raises(openai.InternalServerError, match="does not suit this route"):
        transcribe(["words"])


@pytest.mark.parametrize(
    ("sent", "param"),
    [
        ({"json": {"file": "a.wav"}}, "file"),
        ({"files": {"file": (None, "a.wav")}}, "file"),
        ({"files": {"audio": b"{}"}}, "file"),
        ({"files": [("file", b"{}"), ("file", b"{}")]}, "file"),
        ({"files": {"file": b"{}", "prompt": b"a"}}, "prompt"),
        ({"files": {"file": b"{}"}, "data": {"language": ["en", "de"]}}, "language"),
    ],
    ids=str,
)
def test_a_malformed_form_is_refused(served, sent, param):
    reply = served.http.post(PATH, **sent)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_the_form_is_described(served):
    body = served.http.get("/openapi.json").json()["paths"][PATH]["post"]["requestBody"]
    assert {"file", "model", "stream"} <= body["content"]["multipart/form-data"]["schema"][
        "properties"
    ].keys()
