"""Tiny random models for question answering, fill-mask, zero-shot, sequence-to-sequence and sounds."""

import io
import wave

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.backends.tiny_models import WORDS, save, tiny, word_tokenizer

NLI_LABELS = {0: "contradiction", 1: "neutral", 2: "entailment"}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
CONVOLUTIONS = {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwx", "##y", "##z", "."]


def letters(count, seed=0):
    return " ".join(np.random.default_rng(seed).choice([*"abcdefghijklmnopqrstuvwx"], count))


def png(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize((40 + seed, 30)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def noise(seconds, seed=0):
    """A WAV file, and its samples."""
    samples = np.random.default_rng(seed).integers(-9000, 9000, int(16_000 * seconds), "<i2")
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 16_000, 0, "NONE", ""))
        out.writeframes(samples.tobytes())
    return file.getvalue(), samples.astype(np.float32) / 32768


def bert(path, architecture, **config):
    tokenizer = transformers.BertTokenizer({piece: index for index, piece in enumerate(PIECES)})
    return save(path, tiny(architecture, vocab_size=len(PIECES), pad_token_id=0, **config), tokenizer)


def nli(path, architecture="BertForSequenceClassification", labels=NLI_LABELS):
    names = {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    if architecture.startswith("Bert"):
        return bert(path, architecture, **names)
    return save(path, tiny(architecture, init_std=0.5, **DECODER, **names), word_tokenizer())


def encoder_decoder(architecture, **config):
    if "T5" in architecture:
        torch.manual_seed(0)
        kind = getattr(transformers, architecture)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        tokens = {"vocab_size": len(WORDS), "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        factor = 1.0 if architecture.startswith("MT5") else 4.0  # With more, mT5's best beams tie.
        return kind(kind.config_class(initializer_factor=factor, **sizes, **tokens, **config)).eval()
    return tiny(architecture, init_std=0.7, decoder_start_token_id=2, **DECODER, **config)


def text_to_text(path, architecture="BartForConditionalGeneration", generation=None, **config):
    model = encoder_decoder(architecture, **config)
    model.generation_config.update(**generation or {})
    return save(path, model, word_tokenizer(model_max_length=64))


def captioner(path, family="trocr"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    vision = sizes | {"image_size": 32, "patch_size": 16, "initializer_range": 0.5}
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    text = sizes | tokens | {"max_position_embeddings": 32, "initializer_range": 0.5}
    if family == "blip":
        config = transformers.BlipConfig(text_config=text | {"sep_token_id": 2}, vision_config=vision)
        model = transformers.BlipForConditionalGeneration(config)
    elif family == "git":
        model = transformers.GitForCausalLM(transformers.GitConfig(vision_config=vision, **text))
    else:
        decoder = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
        config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
            transformers.ViTConfig(**vision),
            transformers.TrOCRConfig(max_position_embeddings=32, init_std=0.7, **decoder, **tokens),
        )
        model = transformers.VisionEncoderDecoderModel(config)
        model.generation_config.update(
            decoder_start_token_id=2, eos_token_id=2, pad_token_id=1, use_cache=False
        )
    return save(
        path, model, word_tokenizer(), transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    )


def sound_classifier(path, family="wav2vec2"):
    labels = {"id2label": {0: "dog", 1: "rain", 2: "speech"}}
    if family == "ast":
        model = tiny("ASTForAudioClassification", max_length=100, num_mel_bins=32, **labels)
        return save(path, model, transformers.ASTFeatureExtractor(max_length=100, num_mel_bins=32))
    model = tiny("Wav2Vec2ForSequenceClassification", classifier_proj_size=8, **CONVOLUTIONS, **labels)
    return save(path, model, transformers.Wav2Vec2FeatureExtractor())


def close(results):
    """The results, with their scores to be compared roughly."""
    if isinstance(results, list):
        return [*map(close, results)]
    return results | {"score": pytest.approx(float(results["score"]), abs=1e-4)}
