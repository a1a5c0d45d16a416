"""Trained speech models, through a real server and OpenAI's client."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

from tests.backends.sounds import encoded, written
from tests.backends.speech import RATE, lecture, random_ctc, spoken, word_error_rate
from tests.servers import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio


def test_whisper_transcribes_ten_minutes_of_m4a_and_a_short_recording_meanwhile(server, audio):
    server.client.start("b", server.add("hf:openai/whisper-tiny"))
    speech = lecture(600, pause=5)
    file = ("talk.m4a", encoded(speech.samples, RATE, "ipod", "aac"))
    short = written(spoken("Good morning."), RATE)
    with ThreadPoolExecutor() as pool:
        long = pool.submit(
            audio.transcriptions.create, model="whisper-1", file=file, response_format="verbose_json"
        )
        wait_until(lambda: server.client.backend("b")["batch_sizes"])
        assert "morning" in audio.transcriptions.create(model="b", file=short, response_format="text")
        assert not long.done()
    answer = TranscriptionVerbose.model_validate(long.result().to_dict())
    assert word_error_rate(speech.text, answer.text) < 0.25
    assert answer.duration == pytest.approx(len(speech.samples) / RATE, abs=0.2)
    assert answer.usage.seconds == pytest.approx(answer.duration, abs=1)
    assert answer.language == "english"
    assert answer.segments[-1].start == pytest.approx(speech.starts[-1], abs=6)
    assert all(before.end <= after.start for before, after in itertools.pairwise(answer.segments))

    german = written(spoken("Guten Morgen. Ich habe einen Hund und eine Katze.", "de"), RATE)
    translated = audio.translations.create(model="whisper-1", file=german, response_format="verbose_json")
    assert "morning" in TranslationVerbose.model_validate(translated.to_dict()).text.lower()
    for sent, param in (({"file": short, "language": "xx"}, "language"), ({"file": b"text"}, "file")):
        with pytest.raises(openai.BadRequestError) as caught:
            audio.transcriptions.create(model="b", stream=True, **sent)
        assert caught.value.param == param


def test_wav2vec2_streams_and_times_a_long_recording(server, audio):
    server.client.start("b", server.add("hf:facebook/wav2vec2-base-960h"))
    speech = lecture(31)
    file = written(speech.samples, RATE)
    *deltas, done = audio.transcriptions.create(model="b", file=file, stream=True)
    assert len(deltas) == 2
    assert "".join(event.delta for event in deltas) == done.text
    assert word_error_rate(speech.text, done.text) < 0.4

    timed = audio.transcriptions.create(
        model="b", file=file, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    TranscriptionVerbose.model_validate(timed.to_dict())
    assert [word.word for word in timed.words] == done.text.split()
    assert [segment.start for segment in timed.segments] == pytest.approx(speech.starts, abs=0.3)

    with pytest.raises(openai.BadRequestError, match="cannot translate"):
        audio.translations.create(model="b", file=file)
    with pytest.raises(openai.BadRequestError, match="only for Whisper") as caught:
        audio.transcriptions.create(model="b", file=file, prompt="Hello")
    assert caught.value.param == "prompt"


def test_an_hour_survives_small_timeouts_and_a_job_answers_as_predict_does(server, tmp_path):
    server.client.start(
        "b", server.add(random_ctc(tmp_path / "ctc")), timeout=3, worker_timeout=2.9, threads=1
    )
    hour = written(np.resize(spoken("Good morning.")[::2], 3600 * 8000), 8000, subtype="ULAW")
    answer = server.client.predict("b", hour, parameters={"timestamp_granularities": ["segment"]})
    assert (answer["output"]["duration"], answer["usage"]) == (3600, {"audio_seconds": 3600})

    minutes = hour[: 100 * 8000]
    id = server.client.submit("b", minutes)["id"]
    wait_until(lambda: server.client.job(id)["status"] in ("done", "failed"))
    assert server.client.job(id)["output"] == server.output("b", minutes)


def test_a_job_of_many_recordings_leaves_room_for_clients(server, tmp_path):
    server.client.start("b", server.add(random_ctc(tmp_path / "ctc")), max_batch_size=2)
    files = [("file", written(np.zeros(40 * RATE), RATE))] * 8
    job = server.http.post("/api/v1/backends/b/jobs", files=files).json()
    wait_until(lambda: server.http.get(f"/api/v1/jobs/{job['id']}").json()["status"] == "done")
    assert [*server.client.backend("b")["batch_sizes"]] == ["1"]
