"""The speech runner, against transformers' own pipeline."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import hf_hub_download

from backends.messages import Call, Item
from tests import bundles
from tests.backends.sounds import sweep, written
from tests.backends.speech import RATE, lecture, random_ctc, spoken, word_error_rate

pytestmark = pytest.mark.slow

TASK = "automatic-speech-recognition"
WHISPER = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def own():
    return transformers.pipeline(TASK, WHISPER)


@pytest.fixture
def whisper(own, load, tmp_path):
    """Loads whisper-tiny with one beam, which is quicker, and other changes to its generation config."""

    def load_with(**changes):
        path = tmp_path / "whisper"
        own.save_pretrained(path)
        shutil.copy(hf_hub_download(WHISPER, "preprocessor_config.json"), path)
        config = json.loads(Path(hf_hub_download(WHISPER, "generation_config.json")).read_text())
        changed = {key: value for key, value in (config | changes).items() if value is not None}
        (path / "generation_config.json").write_text(json.dumps(changed | {"num_beams": 1}))
        return load(path)

    return load_with


def as_json(value):
    return json.loads(json.dumps(value))


def test_whisper_answers_as_its_pipeline_does(whisper, own):
    model, samples = whisper(), lecture(3).samples
    content = written(samples, RATE, subtype="FLOAT")
    assert model(content, return_timestamps=True) == as_json(
        own(samples, return_timestamps=True, num_beams=1)
    )

    prompt = "the old farmer, in lower case"
    prompt_ids = own.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    prompted = own(samples, generate_kwargs={"prompt_ids": prompt_ids, "num_beams": 1})
    assert model(content, prompt=prompt, language="English") == prompted != model(content)

    words = model(content, timestamp_granularities="word")["words"]
    chunks = own(samples, return_timestamps="word", num_beams=1)["chunks"]
    assert [word["word"] for word in words] == [chunk["text"].strip() for chunk in chunks]
    starts = [chunk["timestamp"][0] for chunk in chunks]
    assert [word["start"] for word in words] == pytest.approx(starts, abs=0.15)

    assert "special tokens" in model.refusal(content, prompt="<|endoftext|>")
    assert "choose from: af, am" in model.refusal(content, language="klingon")
    assert '"task" must be' in model.refusal(content, task="sing")
    assert '"temperature"' in model.refusal(content, temperature=2)


def test_whisper_is_as_good_on_a_long_recording_as_its_pipeline(whisper, own):
    speech = lecture(40)
    output = whisper()(written(speech.samples, RATE), timestamp_granularities=["segment", "word"])
    expected = own(speech.samples, return_timestamps=True, num_beams=1)["text"]
    assert word_error_rate(speech.text, output["text"]) <= word_error_rate(speech.text, expected) + 0.03
    assert "".join(segment["text"] for segment in output["segments"]) == output["text"]
    assert [word["word"] for word in output["words"]] == output["text"].split()
    assert output["words"][-1]["end"] == pytest.approx(output["duration"], abs=1)


def test_a_few_samples_past_a_window_are_given_no_words(whisper):
    speech = spoken("The children played in the garden.")
    padded = np.pad(speech, (0, 30 * RATE + 80 - len(speech)))
    output = whisper()(written(padded, RATE), timestamp_granularities="segment")
    assert output["duration"] == 30.005
    assert [segment for segment in output["segments"] if segment["start"] >= 30] == []


def test_an_english_only_whisper_takes_english_and_does_not_translate(whisper):
    model = whisper(
        is_multilingual=False, lang_to_id=None, task_to_id=None, forced_decoder_ids=[[1, 50259], [2, 50359]]
    )
    content = written(spoken("Good morning."), RATE)
    assert "morning" in model(content, language="en", task="transcribe")["text"]
    assert "only English" in model.refusal(content, language="de")
    assert "cannot translate" in model.refusal(content, task="translate")
    assert model.pipeline.runner.facts["translates"] is False


def test_whisper_skips_silence_if_its_generation_config_says_so(whisper):
    model = whisper(no_speech_threshold=0.0, logprob_threshold=0.0, max_new_tokens=4)
    assert model(written(np.zeros(RATE), RATE)) == {"text": ""}


def test_a_short_recording_goes_ahead_of_long_ones_which_still_get_their_turns(load, tmp_path, monkeypatch):
    monkeypatch.setattr("backends.plugins.progress._INTERVAL", 0)
    model = load(random_ctc(tmp_path / "ctc"))

    def call(id, seconds):
        return Call(id, "test", Item(written(sweep(seconds, 8000), 8000), False), b"{}", streamed=True)

    def step(*calls):
        """The id of the call whose turn it was."""
        [turn] = {outcome.id for outcome in model.stepper.step(calls, ())}
        return turn

    assert [step(call(0, 200), call(1, 200), call(9, 1)), step(), step(), step(), step()] == [9, 0, 1, 0, 1]
    reported = []
    model.pipeline.send_progress_to(reported.append)
    assert step(call(2, 1), call(3, 1), call(4, 1)) == 2
    assert set(reported) == {0, 1, 2}
    assert reported.count(2) > 1  # From within the model too.
    assert [step() for _ in range(4)] == [0, 3, 1, 4]


def test_a_handler_stands_around_the_model_and_keeps_its_own_parameters(load, tmp_path):
    path = random_ctc(tmp_path / "ctc")
    expected = transformers.pipeline(TASK, str(path))(np.sin(np.arange(RATE, dtype=np.float32)))["text"]
    assert "only for Whisper" in load(path).refusal(written(sweep(1, RATE), RATE), language="en")
    handler = """
        import numpy as np

        def preprocess(item, context):
            return np.sin(np.arange(item, dtype=np.float32))

        def postprocess(output, context):
            return [context.parameters["language"], output]
    """
    bundles.write(path, {"handler.py": handler})
    assert load(path)(RATE, language="en") == ["en", {"text": expected}]
