"""Tiny image-and-text models with random weights, each with its family's own processor."""

import base64
import io

import PIL.Image
import torch
import transformers

from tests.backends.language_models import SIZES, SPECIAL, byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PICTURE' }}{% endfor %}<end>{% endfor %}<assistant>"
)
VISION = {**SIZES, "num_hidden_layers": 1, "image_size": 16, "patch_size": 4, "initializer_range": 0.3}


def picture(seed, size=(40, 24)):
    colours = torch.randint(256, (2, 2, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return PIL.Image.fromarray(colours.numpy()).resize(size)


MESSAGE_PARTS = [
    [picture(1), "What is it?"],
    [picture(2), "What is it?"],
    ["long " * 50, picture(3, (20, 50)), "and", picture(1), "?"],
    ["Only words. " * 30],
    [picture(1), "What is it?"],
]


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def as_openai(parts):
    """A user's message of texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def generated(model, processor, parts, count):
    """The prompt's length and the greedy answer's tokens, by transformers alone."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    length = inputs["input_ids"].shape[1]
    return length, model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, length:].tolist()


def _tokenizer(**named):
    tokenizer = byte_tokenizer(None, [*SPECIAL, *named.values()])
    tokenizer._set_model_specific_special_tokens(named)
    return tokenizer


def _text(tokenizer, **more):
    sizes = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024}
    return {**sizes, "vocab_size": len(tokenizer), "initializer_range": 0.3, "eos_token_id": 0, **more}


def _idefics3():
    tokenizer = _tokenizer(image_token="<image>")
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=4
    )
    config = transformers.Idefics3Config(
        text_config=_text(tokenizer, pad_token_id=0),
        vision_config=VISION,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
    )
    return config, processor, "<image>"


def _smolvlm():
    """It needs torchvision."""
    _, like, placeholder = _idefics3()
    images = transformers.SmolVLMImageProcessorPil(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    processor = transformers.SmolVLMProcessor(
        images, like.tokenizer, transformers.SmolVLMVideoProcessor(), image_seq_len=4
    )
    config = transformers.SmolVLMConfig(
        text_config=_text(like.tokenizer, pad_token_id=0),
        vision_config=VISION,
        image_token_id=like.tokenizer.image_token_id,
        pad_token_id=0,
    )
    return config, processor, placeholder


def _llava():
    tokenizer = _tokenizer(image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    config = transformers.LlavaConfig(
        text_config=_text(tokenizer), vision_config=VISION, image_token_index=tokenizer.image_token_id
    )
    return config, processor, "<image>\n"


def _gemma3():
    """A picture's tokens attend to each other in both directions."""
    tokenizer = _tokenizer(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    processor = transformers.Gemma3Processor(images, tokenizer, image_seq_length=4)
    layers = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3Config(
        text_config=_text(tokenizer, sliding_window=8, layer_types=layers, tie_word_embeddings=False),
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        tie_word_embeddings=False,
    )
    return config, processor, "<boi>"


def _qwen2_vl():
    """Positions have three axes, and a picture shifts those of the text after it. It needs torchvision."""
    tokenizer = _tokenizer(image_token="<image>", video_token="<video>", vision_start_token="<vision>")
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    processor = transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    config = transformers.Qwen2VLConfig(
        text_config=_text(tokenizer, rope_parameters=rope, bos_token_id=0),
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "patch_size": 4},
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.video_token_id,
        vision_start_token_id=tokenizer.vision_start_token_id,
    )
    return config, processor, "<vision><image>"


FAMILIES = {
    "idefics3": _idefics3,
    "smolvlm": _smolvlm,
    "llava": _llava,
    "gemma3": _gemma3,
    "qwen2_vl": _qwen2_vl,
}


def image_text(folder, family):
    """Saves a model, and gives it with its processor."""
    config, processor, placeholder = FAMILIES[family]()
    processor.chat_template = TEMPLATE.replace("PICTURE", placeholder)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # Some start as zeros, or too small for a picture to matter.
            parameter += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = 0
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)
