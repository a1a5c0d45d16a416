"""Tiny random models that embed video, and what `encode` gives for files. It needs torchvision.

    python -m tests.backends.multimodal_models FOLDER

reads FOLDER/cases.json, saves the models in FOLDER, and prints each case's vector and number of tokens.
"""

import json
import sys
from pathlib import Path

import soundfile
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import load_video

from tests.backends.language_models import byte_tokenizer

TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
}
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|{{ part.type }}|>{% endif %}"
    "{% endfor %}{% endfor %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
LAYERS = {**SIZES, "intermediate_size": 32, "head_dim": 16, "num_key_value_heads": 1}


def saved(folder, model, processor, dimensions, **more):
    body = folder.with_suffix(".body")
    model.save_pretrained(body)
    processor.save_pretrained(body)
    steps = [modules.Transformer(str(body), **more), modules.Pooling(dimensions), modules.Normalize()]
    whole = SentenceTransformer(modules=steps, prompts={"query": "search: "})
    whole.save(str(folder), create_model_card=False)
    return whole


def embedding_gemma(folder, hears=True):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(None, ["<end>", *TOKENS.values(), "<|video|>"]).backend_tokenizer,
        pad_token="<end>",
        extra_special_tokens=TOKENS,
    )
    processor = transformers.EmbeddingGemma2Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer,
        transformers.EmbeddingGemma2VideoProcessor(add_timestamps=True, max_frames=8),
        chat_template=TEMPLATE,
    )
    text = {"vocab_size": len(tokenizer), "global_head_dim": 16, "embedding_dim": 24}
    audio = {"model_type": "gemma4_audio", "subsampling_conv_channels": [128, 4], "output_proj_dims": 32}
    config = transformers.EmbeddingGemma2Config(
        text_config={**LAYERS, **text},
        vision_config={**LAYERS, "model_type": "gemma4_vision", "position_embedding_size": 256},
        audio_config={**SIZES, **audio} if hears else None,
        image_token_id=processor.image_token_id,
        audio_token_id=processor.audio_token_id,
        video_token_id=processor.video_token_id,
    )
    return saved(folder, transformers.EmbeddingGemma2Model(config), processor, 24, max_seq_length=1024)


def video_mae(folder):
    config = transformers.VideoMAEConfig(**SIZES, intermediate_size=32, image_size=32, num_frames=4)
    processor = transformers.VideoMAEVideoProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    )
    return saved(folder, transformers.VideoMAEModel(config), processor, 32)


def fetch_videos(self, paths, sample_indices_fn=None):
    """transformers' own reading of a file, with its PyAV backend in the place of torchcodec."""
    videos = [load_video(path, backend="pyav", sample_indices_fn=sample_indices_fn) for path in paths]
    return [*zip(*videos, strict=True)]


def encoded(model, folder, parts, prompt_name):
    readers = {
        "text": str,
        "image": lambda name: Image.open(folder / name),
        "audio": lambda name: soundfile.read(folder / name, dtype="float32")[0],
        "video": lambda name: str(folder / name),
    }
    item = {kind: readers[kind](value) for kind, value in parts.items()}
    [output] = model.encode([item], prompt_name=prompt_name, output_value=None)
    return {"vector": output["sentence_embedding"].tolist(), "tokens": len(output.get("input_ids", ()))}


def main(folder):
    torch.manual_seed(0)
    BaseVideoProcessor.fetch_videos = fetch_videos
    models = {"gemma": embedding_gemma(folder / "gemma"), "mae": video_mae(folder / "mae")}
    embedding_gemma(folder / "deaf", hears=False)
    cases = json.loads((folder / "cases.json").read_text())
    print(json.dumps({name: encoded(models[model], folder, *rest) for name, (model, *rest) in cases.items()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
