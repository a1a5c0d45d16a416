"""Tiny transformers models of any class, with random weights large enough for mistakes to show."""

import safetensors.torch
import tokenizers
import torch
import transformers

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "<eot>", *"abcdefghijklmnopqrstuvwxyz", "word"]
_SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 16,
    "max_position_embeddings": 64,
    "initializer_range": 0.5,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}


def word_tokenizer(**settings):
    """Each letter is a word. A text is wrapped in <s> and </s>."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(WORDS[:5])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    usual = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **usual | settings)


def tiny(architecture, **config):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**_SIZES | config)).eval()


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def drop_weights(file, containing):
    weights = safetensors.torch.load(file.read_bytes())
    kept = {name: weight for name, weight in weights.items() if containing not in name}
    assert len(kept) < len(weights)
    safetensors.torch.save_file(kept, file, {"format": "pt"})
