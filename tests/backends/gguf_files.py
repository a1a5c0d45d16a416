"""Write a transformers model as llama.cpp's converter would."""

import json

import gguf
import numpy as np


def write_gguf(path, model, tokenizer, kind="F32", architecture=None, edit=None):
    """`edit` may change the writer, and the tensors by name, before they are written."""
    config = model.config
    architecture = architecture or config.model_type
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer)
    tensors = _tensors(model)
    if edit:
        edit(writer, tensors)
    for name, values in tensors.items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.parent


def _add_tokenizer(writer, tokenizer):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    special = tokenizer.added_tokens_decoder
    writer.add_token_types(
        [gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in range(len(tokens))]
    )
    if merges := json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        writer.add_token_scores([0.0] * len(tokens))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


def _tensors(model):
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    order = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    tensors = {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            values = values.reshape(-1, config.head_dim, *values.shape[1:])[:, order].reshape(values.shape)
        tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = values
    return tensors
