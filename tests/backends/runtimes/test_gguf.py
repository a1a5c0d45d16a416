"""GGUF files on both engines, against the models that they were written from."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers

from backends.errors import BundleError
from backends.runtimes.gguf.tensors import GgufWeight
from tests import bundles
from tests.backends.gguf_files import write_gguf
from tests.backends.language.schemas import response_format
from tests.backends.language_models import (
    SPECIAL,
    byte_tokenizer,
    greedy,
    llama_like,
    own_logprobs,
    prompt_logprobs,
)

pytestmark = pytest.mark.slow

IDS = list(range(10, 80))
ENGINES = ["openvino", "torch"]


@pytest.fixture
def llama(tmp_path):
    return llama_like(tmp_path / "source")


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {"tie_word_embeddings": True}), ("qwen2", {}), ("qwen3", {"head_dim": 32})],
)
def test_a_file_alone_chats_as_its_source_does(load, tmp_path, family, config, engine):
    own, tokenizer = llama_like(tmp_path / "source", family, **config)
    model = load(write_gguf(tmp_path / "m/a.gguf", own, tokenizer), engine=engine)
    assert (model.impl, model.pipeline.runner.facts["engine"]) == ("gguf", engine.replace("auto", "openvino"))
    assert prompt_logprobs(model, IDS) == pytest.approx(own_logprobs(own, IDS), abs=1e-3)
    answer = model([{"role": "user", "content": "hé"}], temperature=0, max_tokens=8)
    assert answer["text"] == greedy(own, tokenizer, tokenizer.encode("<user>hé<end><assistant>"), 8)
    assert model("a", response_format=response_format({"const": ["hé"]}))["text"] == '["hé"]'


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [("F16", 1e-3), ("BF16", 1e-3), ("Q8_0", 1e-3), ("Q4_0", 1e-3), ("Q4_1", 1e-3), ("Q5_0", 0.1)],
)
def test_quantised_weights_give_what_transformers_reads_them_as(load, tmp_path, llama, kind, tolerance):
    path = write_gguf(tmp_path / "m/a.gguf", *llama, kind)
    own = transformers.AutoModelForCausalLM.from_pretrained(path, gguf_file="a.gguf", dtype="float32")
    assert prompt_logprobs(load(path), IDS) == pytest.approx(own_logprobs(own, IDS), abs=tolerance)


@pytest.mark.parametrize(
    ("pre", "adds_bos", "start"),
    [("qwen2", True, [3]), ("qwen2", None, []), ("llama-bpe", None, [3]), ("llama-bpe", False, [])],
)
def test_special_tokens_keep_their_ids_and_a_text_starts_as_in_llama_cpp(
    load, tmp_path, llama, pre, adds_bos, start
):
    own, _ = llama
    wide = [f"<\uff5c{name}\uff5c>" for name in ("begin\u2581of\u2581text", "User", "Assistant")]
    tokenizer = byte_tokenizer(
        "{{ bos_token }}" + wide[1] + "{{ messages[0].content }}" + wide[2], [*SPECIAL[:3], *wide]
    )

    def add_fields(writer, _):
        writer.add_tokenizer_pre(pre)
        writer.add_bos_token_id(3)
        if adds_bos is not None:
            writer.add_add_bos_token(adds_bos)

    pipeline = load(write_gguf(tmp_path / "m/a.gguf", own, tokenizer, edit=add_fields)).pipeline

    def ids_of(item):
        return pipeline.runner.prepare(item, pipeline.context).ids

    assert ids_of([{"role": "user", "content": "hi"}]) == [
        3,
        4,
        *tokenizer.encode("hi"),
        5,
    ]
    assert ids_of("<|endoftext|>") == [*start, *tokenizer.encode("<|endoftext|>")]


def test_q4_k_blocks_are_kept_in_four_bits_with_their_own_values():
    """The gguf package reads this type but cannot write it, so the blocks are random bytes."""
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (6, 144), np.uint8)
    blocks[:, :4] = random.uniform(-0.1, 0.1, (6, 2)).astype(np.float16).view(np.uint8)
    blocks[0, :2] = 0  # A scale of 0, with minimums that are not.
    tensor = SimpleNamespace(
        data=blocks.reshape(3, -1), shape=[512, 3], tensor_type=gguf.GGMLQuantizationType.Q4_K
    )
    matrix = GgufWeight(tensor).compact()
    assert (matrix.bits, int(matrix.values.min()), int(matrix.values.max())) == (4, 0, 15)
    restored = ((matrix.values - matrix.zero_points) * matrix.scales).flatten(1)
    torch.testing.assert_close(restored, GgufWeight(tensor).dense())


@pytest.mark.parametrize("engine", ENGINES)
def test_llama_3s_rope_scaling_is_followed(load, tmp_path, engine):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 32, **scaling}
    own, tokenizer = llama_like(tmp_path / "source", rope_parameters=rope)

    def add_factors(writer, tensors):
        unscaled = 1e4 ** -(torch.arange(0, 16, 2) / 16)
        tensors["rope_freqs.weight"] = (unscaled / own.model.rotary_emb.inv_freq).numpy()

    model = load(write_gguf(tmp_path / "m/a.gguf", own, tokenizer, edit=add_factors), engine=engine)
    assert prompt_logprobs(model, IDS) == pytest.approx(own_logprobs(own, IDS), abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"architecture": "gemma2"}, "this one is gemma2.*engine: torch"),
        ({"architecture": "unheard-of"}, "architecture unheard-of is not supported"),
        ({"edit": lambda _, tensors: tensors.pop("blk.1.ffn_up.weight")}, "lacks the tensor blk.1.ffn_up"),
        ({"edit": lambda _, tensors: tensors.update({"x.bias": np.ones(2, "f4")})}, "has the tensor x.bias"),
        (
            {"edit": lambda _, tensors: tensors.update({"output_norm.weight": np.ones(2, "f4")})},
            r"shape \[2\]",
        ),
        ({"edit": lambda writer, _: writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)}, "yarn rope"),
        ({"edit": lambda writer, _: writer.add_uint16("split.count", 2)}, "llama-gguf-split"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_with_the_reason(load, tmp_path, llama, arguments, cause):
    with pytest.raises(BundleError, match=cause):
        load(write_gguf(tmp_path / "m/a.gguf", *llama, **arguments))


def test_torch_does_not_make_up_missing_weights(load, tmp_path, llama):
    path = write_gguf(
        tmp_path / "m/a.gguf", *llama, edit=lambda _, tensors: tensors.pop("blk.1.ffn_up.weight")
    )
    with pytest.raises(BundleError, match=r"no weights for model\.layers\.1\.mlp\.up_proj"):
        load(path, engine="torch")


@pytest.mark.parametrize("kept", [6, 30, 2000, -1000])
def test_a_file_that_is_cut_short_says_so(load, tmp_path, llama, kept):
    file = write_gguf(tmp_path / "m/a.gguf", *llama) / "a.gguf"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(BundleError, match="cut short or damaged"):
        load(file.parent)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.gguf": b"version https://git-lfs"}, "not a GGUF file"),
        ({"q4.gguf": b"GGUF", "q8.gguf": b"GGUF"}, "set options.file"),
        ({"a-00001-of-00002.gguf": b"GGUF", "a-00002-of-00002.gguf": b"GGUF"}, "llama-gguf-split"),
    ],
)
def test_the_import_refuses_what_could_never_load(load, tmp_path, files, cause):
    with pytest.raises(BundleError, match=cause):
        load(bundles.write(tmp_path / "m", files))


def test_a_converted_copy_beside_a_folders_own_weights_is_not_what_is_served(load, tmp_path, llama):
    assert load(write_gguf(tmp_path / "source/a.gguf", *llama)).impl == "transformers"
