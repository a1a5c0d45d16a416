"""Audio classification, against transformers' pipeline."""

import pytest
import transformers

from tests.backends.task_models import close, noise, sound_classifier

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:At least one mel filter")]


@pytest.mark.parametrize("family", ["wav2vec2", "ast"])
def test_sounds_of_mixed_lengths_equal_the_pipeline(load, tmp_path, family):
    path = sound_classifier(tmp_path / family, family)
    own, model = transformers.pipeline("audio-classification", path), load(path)
    files, samples = zip(*(noise(seconds, seed) for seed, seconds in enumerate((0.05, 0.4, 1))), strict=True)
    assert model.batch(files) == [close(own(sound)) for sound in samples]
    assert model.outcomes(files[:1])[0].usage == {"audio_seconds": 1}
    model.tune([1.1, 0, 1.1], ["a", "weather", "c"])
    assert [entry["label"] for entry in model(files[0])] == ["weather"]


def test_a_sound_that_the_model_would_not_hear_whole_is_cut_only_on_request(load, tmp_path):
    model = load(path := sound_classifier(tmp_path / "ast", "ast"))
    file, samples = noise(3)
    assert "longer than the 1.015 seconds" in model.refusal(file)
    assert model(file, truncate=True) == close(transformers.pipeline("audio-classification", path)(samples))
    assert model.outcomes([file], truncate=True)[0].usage["truncated_inputs"] == 1
    assert "too short" in model.refusal(noise(0.01)[0])
    assert "never opens" in model.refusal(str(path / "config.json"))
