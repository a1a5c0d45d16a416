"""Every torch and transformers task in real workers on a pretend GPU, against its answer on the CPU."""

import base64
import hashlib
import io
import json
import wave

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from backends.execution.comparing import difference
from tests import bundles
from tests.backends.tiny_models import WORDS, save, tiny, word_tokenizer
from tests.fakes import gpu
from tests.servers import Server, refused

pytestmark = pytest.mark.slow

LABELS = {"id2label": {0: "contradiction", 1: "neutral", 2: "entailment"}}
QUESTION = {"state": "a b", "questions": {"q": {"type": "noul", "instructions": "c"}}}
GENERATE = {"seed": 1, "top_p": 0.9, "max_tokens": 6, "logprobs": 1, "repetition_penalty": 1.2}
ENGINE = """
import torch, transformers

class DecisionEngine:
    def __init__(self, path, max_length, device):
        self.model = transformers.AutoModelForSequenceClassification.from_pretrained(path).to(device)

    def predict(self, request):
        logits = self.model(torch.tensor([[0, 5, 2]], device=self.model.device)).logits
        answers = {name: {"noul": logits.softmax(1)[0, 0].item()} for name in request["questions"]}
        return {"answers": answers, "usage": {"input_tokens": 3}}
"""
STRUCTURE = """
import torch

def build_structure():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    variables = gpu.install(tmp_path_factory.mktemp("gpu"), real_torch=True)
    running = Server(tmp_path_factory.mktemp("server"), **variables)
    yield running
    running.kill()


def picture():
    Image.linear_gradient("L").resize((48, 32)).save(file := io.BytesIO(), "PNG")
    return {"b64": base64.b64encode(file.getvalue()).decode()}


def sound():
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 16_000, 0, "NONE", ""))
        out.writeframes(np.random.default_rng(0).integers(-9000, 9000, 8000, "<i2").tobytes())
    return {"b64": base64.b64encode(file.getvalue()).decode()}


def text(architecture, **config):
    return lambda path: save(path, tiny(architecture, **config), word_tokenizer())


def vision(architecture):
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return lambda path: save(path, tiny(architecture, image_size=32, **LABELS), processor)


def detector(path):
    model = tiny("YolosForObjectDetection", image_size=[32, 32], num_detection_tokens=4, **LABELS)
    save(path, model, transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 64}))


def ctc(path):
    sizes = {"conv_dim": (8,) * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    bundles.write(path, {"vocab.json": json.dumps({word: n for n, word in enumerate(WORDS)})})
    tokenizer = transformers.Wav2Vec2CTCTokenizer(path / "vocab.json")
    save(path, tiny("Wav2Vec2ForCTC", **sizes), tokenizer, transformers.Wav2Vec2FeatureExtractor())


def whisper(path):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    tokens = {"decoder_start_token_id": 0, "begin_suppress_tokens": None, "max_target_positions": 300}
    model = tiny("WhisperForConditionalGeneration", init_std=0.5, **sizes, **tokens)
    model.generation_config.max_new_tokens = 4
    tokenizer = transformers.WhisperTokenizer(vocab={word: n for n, word in enumerate(WORDS)}, merges=[])
    save(path, model, tokenizer, transformers.WhisperFeatureExtractor())


def chat(path):
    from tests.backends.language_models import causal

    causal(path)


def adapted(path):
    text("LlamaForCausalLM")(path)
    config = peft.LoraConfig(r=2, init_lora_weights=False)
    peft.get_peft_model(tiny("LlamaForCausalLM"), config).save_pretrained(path)


def engine(path):
    text("BertForSequenceClassification")(path)
    (path / "inference.py").write_text(ENGINE)


def module(path):
    bundles.write(path, {"model.py": STRUCTURE})
    exec(STRUCTURE, names := {})
    return names["build_structure"]().eval()


def weights(path):
    torch.save(module(path).state_dict(), path / "model.pt")


def pickled(path):
    torch.save(module(path), path / "model.pt")


def exported(path):
    torch.export.save(torch.export.export(module(path), (torch.ones(1, 2),)), path / "model.pt2")


def case(make, item, parameters=None, **options):
    return make, item, parameters or {}, options


CASES = {
    "text-classification": case(text("DistilBertForSequenceClassification", **LABELS), "a b"),
    "token-classification": case(text("BertForTokenClassification", **LABELS), "a b"),
    "image-classification": case(vision("ViTForImageClassification"), picture()),
    "object-detection": case(detector, picture(), {"threshold": 0}),
    "speech by ctc": case(ctc, sound()),
    "speech by whisper": case(whisper, sound()),
    "embedding": case(text("BertModel"), "a b"),
    "picture embedding": case(vision("ViTModel"), picture()),
    "rerank": case(text("BertForSequenceClassification", num_labels=1), {"query": "a", "document": "b"}),
    "generation": case(text("LlamaForCausalLM"), "a b", GENERATE),
    "generation in int8": case(text("GPT2LMHeadModel"), "a b", GENERATE, int8=True),
    "generation with an adapter": case(adapted, "a b", GENERATE),
    "recurrent generation": case(text("MambaForCausalLM"), "a b", GENERATE),
    "causal decision": case(chat, QUESTION, task="decision"),
    "nli decision": case(text("BertForSequenceClassification", **LABELS), QUESTION, task="decision"),
    "checkpoint decision": case(
        engine, QUESTION, inference_sha256=hashlib.sha256(ENGINE.encode()).hexdigest()
    ),
    "torch weights": case(weights, [[1, 2]]),
    "torch pickle": case(pickled, [[1, 2]], allow_pickle=True),
    "torch export": case(exported, [[1, 2]]),
}


@pytest.mark.parametrize(("make", "item", "parameters", "options"), CASES.values(), ids=CASES)
def test_a_task_gives_the_answer_that_it_gives_on_the_cpu(
    server, load, tmp_path, name, make, item, parameters, options
):
    make(path := tmp_path / name)
    backend = server.client.start(name, server.add(path), device="cuda", options=options)
    assert backend["device"] == "cuda:0"
    expected = load(path, pinned=options, **options)(item, **parameters)
    assert expected
    assert difference(server.output(name, item, **parameters), expected, 1e-3) is None


def test_generation_is_packed_when_the_model_is_spread_over_two_cards(server, load, tmp_path, name):
    text("LlamaForCausalLM", num_hidden_layers=2)(path := tmp_path / name)
    first, second = (
        ("model.embed_tokens", "model.rotary_emb", "model.layers.0"),
        ("model.layers.1", "model.norm", "lm_head"),
    )
    options = {"device_map": dict.fromkeys(first, 0) | dict.fromkeys(second, 1)}
    backend = server.client.start(name, server.add(path), device="cuda", options=options)
    assert (backend["device"], backend["facts"]["packed"]) == ("cuda:0,1", True)
    assert difference(server.output(name, "a b", **GENERATE), load(path)("a b", **GENERATE), 1e-3) is None


def test_examples_written_on_a_cpu_allow_for_a_checkpoints_half_precision(server, load, tmp_path, name):
    model = tiny("BertModel", num_hidden_layers=4, initializer_range=0.2).bfloat16()
    path = save(tmp_path / name, model, word_tokenizer())
    exact = load(path)("a b c")
    (path / "model.yaml").write_text(json.dumps({"examples": [{"input": "a b c", "output": exact}]}))
    server.client.start(name, server.add(path), device="cuda", strict_math=True)
    assert difference(server.output(name, "a b c"), exact, 1e-3) is not None


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("on_card + torch.ones(2)", "found cpu and cuda:0"),
        ("(on_card * 2).numpy()", "Use Tensor.cpu() first"),
    ],
)
def test_the_pretend_gpu_refuses_what_a_gpu_refuses(server, folder, name, mistake, cause):
    handler = f"""
        import torch

        class Model:
            def predict(self, items, contexts):
                on_card = torch.ones(2).to(contexts[0].device)
                return [{mistake}]
    """
    server.client.start(name, server.add(folder({"handler.py": handler}), name))
    with refused("model_error", cause):
        server.output(name, 1)
