"""Speech, synthesised on the spot by eSpeak NG, and a tiny model to hear it."""

import io
import json
import random
import subprocess
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
import torch
import transformers

from backends.metrics.words import WordErrorRate
from tests import bundles
from tests.servers import program

RATE = 16000

_WHO = ("The doctor", "My brother", "A young teacher", "The old farmer", "Our manager", "Her sister")
_DID = ("carried", "painted", "discovered", "opened", "remembered", "delivered", "photographed")
_WHAT = ("a yellow bicycle", "the little window", "an empty basket", "the morning paper", "a broken camera")
_WHERE = ("in the garden", "near the station", "before breakfast", "on Saturday", "behind the library")


class Speech(NamedTuple):
    samples: np.ndarray
    sentences: list[str]
    starts: list[float]

    @property
    def text(self):
        return " ".join(self.sentences)


def spoken(text, voice="en-us"):
    command = [program("espeak-ng"), "-v", voice, "-s", "150", "--stdout", text]
    content = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(content), dtype="float32")
    return soxr.resample(samples, rate, RATE)


def lecture(seconds, pause=0):
    """Random sentences, for at least this long, each followed by a pause of so many seconds."""
    chance = random.Random(0)
    parts, sentences, starts = [], [], []
    length = 0
    while length < seconds * RATE:
        sentences.append(" ".join(map(chance.choice, (_WHO, _DID, _WHAT, _WHERE))) + ".")
        starts.append(length / RATE)
        parts.append(np.pad(spoken(sentences[-1]), (0, pause * RATE)))
        length += len(parts[-1])
    return Speech(np.concatenate(parts), sentences, starts)


def word_error_rate(expected, text):
    metric = WordErrorRate()
    return metric.score(metric.count(metric.read_expected(expected), metric.read_expected(text)))


def random_ctc(path):
    """Saves a wav2vec2 with random weights, which gets through an hour in seconds."""
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abc"]
    bundles.write(path, {"vocab.json": json.dumps({token: n for n, token in enumerate(tokens)})})
    config = transformers.Wav2Vec2Config(
        vocab_size=len(tokens),
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        conv_dim=(8,) * 7,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    torch.manual_seed(0)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(path)
    transformers.Wav2Vec2CTCTokenizer(path / "vocab.json").save_pretrained(path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(path)
    return path
