"""Models for sound, and for text beside pictures. None of them opens what a text names."""

import base64
import http.server
import io
import threading

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.backends.language_models import SIZES, byte_tokenizer, causal
from tests.backends.media.test_media import saved
from tests.backends.sounds import written
from tests.backends.videos import video

pytestmark = pytest.mark.slow

PICTURE = Image.effect_mandelbrot((60, 40), (-2, -1, 1, 1), 40).convert("RGB")


@pytest.fixture
def names_of_media(tmp_path):
    """Paths and URLs of media, none of which may be fetched."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    PICTURE.save(tmp_path / "x.png")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        urls = [f"http://127.0.0.1:{mock.server_port}/{name}" for name in ("a.png", "a.wav", "a.mp4")]
        yield [str(tmp_path / "x.png"), *urls]
        mock.shutdown()
    assert fetched == []


def whole(folder, model, processor, *steps):
    model.save_pretrained(folder / "body")
    processor.save_pretrained(folder / "body")
    own = SentenceTransformer(modules=[modules.Transformer(str(folder / "body")), *steps])
    own.save(str(folder / "m"), create_model_card=False)
    return own


@pytest.fixture
def clip(tmp_path):
    torch.manual_seed(0)
    text = {**SIZES, "vocab_size": 262, "max_position_embeddings": 300, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config={**SIZES, "image_size": 64})
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    processor = transformers.CLIPProcessor(pictures, byte_tokenizer(None))
    return whole(tmp_path, transformers.CLIPModel(config), processor)


def test_a_model_for_pictures_keeps_their_names_as_text(load, clip, tmp_path, names_of_media):
    expected = [clip.encode([{"text": name}])[0] for name in names_of_media]
    np.testing.assert_allclose(load(tmp_path / "m").batch(names_of_media), expected, atol=1e-5)


def test_a_model_with_two_towers_takes_either_but_no_mix(load, clip, tmp_path):
    model = load(tmp_path / "m")
    encoded = base64.b64encode(saved(PICTURE)).decode()
    items = [saved(PICTURE), f"data:image/png;base64,{encoded}", {"image": encoded}, b"BMW", {"text": "BMW"}]
    expected = [*clip.encode([PICTURE] * 3), *clip.encode(["BMW"] * 2)]
    np.testing.assert_allclose(model.batch(items), expected, atol=1e-5)
    assert model.pipeline.runner.facts["mixed_inputs"] is False
    assert "cannot mix text and pictures" in model.refusal({"text": "a", "image": encoded})
    assert "takes text or pictures, not video" in model.refusal(video(2))


def test_a_dropped_tower_is_not_listed(load, clip, tmp_path):
    model = load(tmp_path / "m", drop_modules=["0.model.vision_model"])
    assert model.pipeline.runner.facts["modalities"] == ["text"]
    assert "takes text, not pictures" in model.refusal(saved(PICTURE))


def test_a_reranker_keeps_the_names_of_media_as_text(load, tmp_path, names_of_media):
    template = (
        "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}"
    )
    body, tokenizer = causal(tmp_path / "body", template=template, pad_token_id=0, num_labels=1)
    classifier = transformers.AutoModelForSequenceClassification.from_config(body.config).eval()
    classifier.save_pretrained(tmp_path / "body")
    CrossEncoder(str(tmp_path / "body")).save(str(tmp_path / "m"), create_model_card=False)
    with torch.no_grad():
        texts = (tokenizer(f"query: {name}document: {name}", return_tensors="pt") for name in names_of_media)
        expected = [classifier(**text).logits.item() for text in texts]
    pairs = [{"query": name, "document": name} for name in names_of_media]
    model = load(tmp_path / "m", activation="none")
    assert "message" in model.pipeline.runner.model.modalities
    np.testing.assert_allclose(model.batch(pairs), expected, atol=1e-4)


def wav2vec2(folder):
    sizes = {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SIZES, **sizes))
    (folder / "vocab.json").write_text('{"<pad>": 0, "<unk>": 1, "|": 2, "a": 3}')
    tokenizer = transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json")
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    return whole(folder, model, processor, modules.Pooling(32))


def whisper(folder):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = transformers.WhisperModel(transformers.WhisperConfig(d_model=36, **sizes))
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), byte_tokenizer(None))
    return whole(folder, model, processor, modules.Pooling(36))


def clap(folder):
    audio = {
        "patch_embeds_hidden_size": 8,
        "hidden_size": 64,
        "depths": [1] * 4,
        "num_attention_heads": [1] * 4,
    }
    config = transformers.ClapConfig(text_config={**SIZES, "vocab_size": 262}, audio_config=audio)
    extractor = transformers.ClapFeatureExtractor(truncation="rand_trunc")
    processor = transformers.ClapProcessor(extractor, byte_tokenizer(None))
    return whole(folder, transformers.ClapModel(config), processor)


def ast(folder):
    model = transformers.ASTModel(transformers.ASTConfig(**SIZES, max_length=198))
    return whole(folder, model, transformers.ASTFeatureExtractor(max_length=198), modules.Pooling(32))


@pytest.mark.parametrize(
    ("make", "rate", "seconds", "modalities"),
    [
        (wav2vec2, 16_000, 120, ["audio"]),
        (whisper, 16_000, 30, ["audio"]),
        (ast, 16_000, 1.995, ["audio"]),
        (clap, 48_000, 10, ["text", "audio"]),
    ],
)
@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_model_for_sound_hears_its_window(load, tmp_path, make, rate, seconds, modalities):
    torch.manual_seed(0)
    own = make(tmp_path)
    model = load(tmp_path / "m")
    assert model.pipeline.runner.facts["modalities"] == modalities
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, int((seconds + 1) * rate))
    files = [written(noise[:length], rate) for length in (rate // 2, rate, len(noise))]
    heard = [soundfile.read(io.BytesIO(file), round(seconds * rate), dtype="float32")[0] for file in files]
    expected = [own.encode([{"array": samples, "sampling_rate": rate}])[0] for samples in heard]
    np.testing.assert_allclose(model.batch(files), expected, atol=1e-4)
    assert [each.usage["truncated_inputs"] for each in model.outcomes(files)] == [0, 0, 1]
    assert f"the {seconds} s that this model takes" in model.refusal(files[2], truncate=False)
    assert 'send it as {"audio": ...}' in model.refusal(video(2))
    assert "this model takes" in model.refusal({"text": "a", "audio": base64.b64encode(files[0]).decode()})


@pytest.mark.filterwarnings("ignore:At least one mel filter")
def test_a_router_sends_each_modality_to_its_own_model(load, tmp_path, names_of_media):
    transformers.BertModel(transformers.BertConfig(vocab_size=262, **SIZES)).save_pretrained(
        tmp_path / "text"
    )
    byte_tokenizer(None).save_pretrained(tmp_path / "text")
    for_text = [modules.Transformer(str(tmp_path / "text")), modules.Pooling(32)]
    own = SentenceTransformer(modules=[modules.Router({"text": for_text, "audio": [*ast(tmp_path)]})])
    own.save(str(tmp_path / "router"), create_model_card=False)
    samples = np.random.default_rng(0).random(9000, np.float32)
    expected = [*own.encode([samples]), *SentenceTransformer(modules=for_text).encode(names_of_media)]
    items = [written(samples, 16_000, subtype="FLOAT"), *names_of_media]
    np.testing.assert_allclose(load(tmp_path / "router").batch(items), expected, atol=1e-4)
