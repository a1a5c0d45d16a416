"""Tiny language models with random weights, and a tokenizer with one token for each byte."""

import tokenizers
import torch
import transformers

SPECIAL = ["<end>", "<user>", "<assistant>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 2, "sliding_window": 5},
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "mamba": {},
    "phimoe": {"num_key_value_heads": 2, "sliding_window": 12, "num_local_experts": 2},
}


def byte_tokenizer(template=TEMPLATE, special=SPECIAL):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(special + alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", chat_template=template
    )


def causal(folder, family="llama", template=TEMPLATE, **config):
    """Saves a model, and gives it with its tokenizer."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(template)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        bos_token_id=0,
        eos_token_id=0,
        **{
            "initializer_range": 0.3,
            "max_position_embeddings": 1024,
            **SIZES,
            **FAMILIES.get(family, {}),
            **config,
        },
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def llama_like(folder, family="llama", dtype=torch.float32, **config):
    """Like `causal`, with sizes that quantise, and with biases and norms that would be missed."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_key_value_heads": 2}
    model, tokenizer = causal(folder, family, **{"initializer_range": 0.1, **sizes, **config})
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.dim() == 1):
            vector += 0.3 * torch.randn_like(vector)
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
    model.save_pretrained(folder)
    return model.float(), tokenizer


def prompt_logprobs(loaded, ids):
    entries = loaded(ids, echo=True, logprobs=0, max_tokens=0)["logprobs"]
    return [entry["logprob"] for entry in entries[1:]]


def own_logprobs(model, ids):
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0].log_softmax(1)
    return rows[range(len(ids) - 1), ids[1:]].tolist()


def greedy(model, tokenizer, ids, count):
    made = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :]
    return tokenizer.decode(made, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def letter_chances(model, tokenizer, state, asked, options):
    """The documented prompt for a chat model, in one plain forward pass."""
    listed = "\n".join(f"{letter}. {option}" for letter, option in zip("ABCDE", options, strict=False))
    turn = {"role": "user", "content": f"{state}\n\nQuestion: {asked}\n{listed}\nAnswer with one letter."}
    text = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    with torch.no_grad():
        logits = model(**tokenizer(text, return_tensors="pt", add_special_tokens=False)).logits[0, -1]
    return logits[tokenizer.convert_tokens_to_ids([*"ABCDE"[: len(options)]])].softmax(0).tolist(), text


def entailment_chances(model, tokenizer, state, claims):
    with torch.no_grad():
        rows = [model(**tokenizer(state, claim, return_tensors="pt")).logits[0] for claim in claims]
    return torch.stack(rows)[:, model.config.label2id["entailment"]].softmax(0).tolist()
