"""A Llama-like model's forward pass, in under half the operations that transformers takes.

On a CPU, each operation's fixed cost is as much of a lone sequence's step as reading the weights is.
"""

from typing import Any

import torch
from torch.nn.functional import rms_norm, silu

from backends.language.generation.decoder import PackedRow, PrefixCacheLimit
from backends.language.generation.torch_engine import matmul
from backends.language.generation.torch_engine.decoders import PackedDecoder


class LlamaDecoder(PackedDecoder):
    """Runs a float32 model of the families that `llama_like` allows. It shares the model's weights."""

    def __init__(self, model: Any, block_size: int, prefix_limit: PrefixCacheLimit, threads: int) -> None:
        super().__init__(model, block_size, prefix_limit)
        self._heads = model.config.num_attention_heads
        self._key_heads = model.config.num_key_value_heads
        self._fused = [_Layer(layer) for layer in model.model.layers]
        linears = [linear for layer in self._fused for linear in layer.linears]
        matmul.speed_up(torch.nn.ModuleList([*linears, model.lm_head]), threads)

    def _logits(self, tokens: torch.Tensor, positions: torch.Tensor, row: PackedRow) -> torch.Tensor:
        body = self._model.model
        hidden = body.embed_tokens(tokens)
        cos, sin = (part[:, None] for part in body.rotary_emb(hidden, positions))
        half = sin.shape[-1] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        heads, key_heads = self._heads, self._key_heads
        for layer in self._fused:
            projected = layer.query_key_value(_normed(hidden, layer.first_norm))
            projected = projected.view(1, len(row.tokens), -1, 2 * half).transpose(1, 2)
            query_key, value = projected.split_with_sizes([heads + key_heads, key_heads], dim=1)
            if layer.head_norm:
                query_key = rms_norm(query_key, [2 * half], eps=layer.head_norm[1]) * layer.head_norm[0]
            query_key = torch.addcmul(query_key * cos, query_key.roll(half, -1), sin)
            query, key = query_key.split_with_sizes([heads, key_heads], dim=1)
            attended, _ = self.attend(layer, query, key, value, scaling=layer.scaling)
            hidden = layer.output(attended.flatten(2)).add_(hidden)
            gate, up = layer.gate_up(_normed(hidden, layer.second_norm)).chunk(2, dim=-1)
            hidden = layer.down(silu(gate).mul_(up)).add_(hidden)
        logits: torch.Tensor = self._model.lm_head(body.norm(hidden[0, row.kept]))
        return logits


_Norm = tuple[torch.Tensor, float]
"""The weight and the epsilon."""


class _Layer:
    """One layer's parts, with the products that read the same input merged into one."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.query_key_value = _merged(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = attention.o_proj
        self.gate_up = _merged(mlp.gate_proj, mlp.up_proj)
        self.down = mlp.down_proj
        self.linears = (self.query_key_value, self.output, self.gate_up, self.down)
        self.first_norm = (layer.input_layernorm.weight, layer.input_layernorm.variance_epsilon)
        self.second_norm = (
            layer.post_attention_layernorm.weight,
            layer.post_attention_layernorm.variance_epsilon,
        )
        self.scaling = attention.scaling
        self.head_norm: _Norm | None = None
        """Qwen3's, with a row of weights for each head of the query and of the key."""
        if hasattr(attention, "q_norm"):
            weights = [
                norm.weight.expand(projection.out_features // attention.head_dim, 1, -1)
                for norm, projection in (
                    (attention.q_norm, attention.q_proj),
                    (attention.k_norm, attention.k_proj),
                )
            ]
            self.head_norm = (torch.cat(weights).detach(), attention.q_norm.variance_epsilon)


def _normed(values: torch.Tensor, norm: _Norm) -> torch.Tensor:
    weight, epsilon = norm
    return torch.rms_norm(values, weight.shape, weight, epsilon)


def _merged(*parts: Any) -> torch.nn.Linear:
    """Stack linear layers' outputs. Their own weights become views of the result's, so no memory is added."""
    sizes = [part.out_features for part in parts]
    merged = torch.nn.Linear(parts[0].in_features, sum(sizes), bias=False, device="meta")
    merged.weight = torch.nn.Parameter(torch.cat([part.weight.detach() for part in parts]))
    for part, weight in zip(parts, merged.weight.detach().split(sizes), strict=True):
        part.weight.data = weight
    if parts[0].bias is not None:
        merged.bias = torch.nn.Parameter(torch.cat([part.bias.detach() for part in parts]))
    return merged
