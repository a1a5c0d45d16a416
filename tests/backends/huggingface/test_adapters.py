"""An adapter's folder is shipped with its base, and answers as peft does."""

import json
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from backends.errors import BundleError
from backends.huggingface.adapters import warnings_about
from backends.plugins.base import Bundle
from serving.client.sources import files_in, open_source
from tests import bundles
from tests.backends.runtimes.test_question_answering import by_forward
from tests.backends.task_models import bert, close
from tests.backends.tiny_models import WORDS, drop_weights, save, tiny, word_tokenizer
from tests.servers import refused, run

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

TEXT = "a b c"
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def base(tmp_path):
    def saved(architecture, tokenizer=None, **config):
        return save(tmp_path / "base", tiny(architecture, **config), tokenizer or word_tokenizer())

    return saved


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


def trained(model, path, config=None, **settings):
    """Changes every weight that training would, saves the adapter, and gives peft's model."""
    adapted = peft.get_peft_model(model, config or peft.LoraConfig(r=2, **settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.3 * torch.randn_like(weight)
    adapted.save_pretrained(path)
    return adapted


def causal(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


def edit(path, **changes):
    file = path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_generates_as(served, adapted, ids=(5, 6)):
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True}
    own = adapted.generate(input_ids=torch.tensor([ids]), return_dict_in_generate=True, **settings)
    answer = served([*ids], temperature=0, max_tokens=6, token_ids=True, logprobs=0)
    assert answer["token_ids"] == own.sequences[0, len(ids) :].tolist()
    expected = [logits.log_softmax(1).max().item() for logits in own.logits]
    assert [token["logprob"] for token in answer["logprobs"]] == pytest.approx(expected, abs=1e-3)


def assert_classifies_as(answer, adapted, labels):
    scores = adapted(**word_tokenizer()(TEXT, return_tensors="pt")).logits.softmax(1)[0].tolist()
    expected = dict(zip(labels, scores, strict=True))
    assert {entry["label"]: entry["score"] for entry in answer} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        peft.LoraConfig(r=2),
        peft.LoraConfig(r=2, task_type="CAUSAL_LM", target_modules="all-linear", use_rslora=True),
        peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["lm_head", "norm"]),
        peft.LoraConfig(r=2, task_type="CAUSAL_LM", bias="all"),
        peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights="pissa"),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LoHaConfig(r=2, task_type="CAUSAL_LM", target_modules=["v_proj"]),
        peft.LoKrConfig(r=2, task_type="CAUSAL_LM", target_modules=["v_proj"]),
    ],
    ids=["lora", "no task", "rslora", "saved modules", "biases", "pissa", "ia3", "loha", "lokr"],
)
def test_a_causal_adapter_generates_as_peft_does(load, ship, base, adapter, config):
    path = base("LlamaForCausalLM", eos_token_id=4, attention_bias=True)
    adapted = trained(causal(path), adapter, config)
    assert_generates_as(load(ship(adapter)), adapted)


def test_an_adapter_that_changed_its_base_by_chance_is_served_once_converted(load, ship, base, adapter):
    path = base("LlamaForCausalLM", eos_token_id=4)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights="pissa_niter_1")
    adapted = peft.get_peft_model(causal(path), config).eval()
    initial = adapter.with_name("initial")
    adapted.save_pretrained(initial)
    edit(initial, init_lora_weights=True)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.3 * torch.randn_like(weight)
    adapted.save_pretrained(adapter, path_initial_model_for_weight_conversion=str(initial))
    assert_generates_as(load(ship(adapter)), adapted)

    adapted.save_pretrained(path)
    assert any("pissa_niter_1" in warning for warning in load(path).pipeline.runner.facts["warnings"])


def test_an_adapter_under_an_old_peft_gets_a_warning(tmp_path, monkeypatch):
    def about_peft():
        return [warning for warning in warnings_about(bundle) if "peft 0." in warning]

    files = {"config.json": "{}", "adapter_config.json": "{}"}
    bundle = Bundle(path=bundles.write(tmp_path / "bundle", files), files=sorted(files), options={})
    assert about_peft() == []
    old = {"peft-0.19.1.dist-info/METADATA": "Name: peft\nVersion: 0.19.1\n"}
    monkeypatch.syspath_prepend(bundles.write(tmp_path / "packages", old))
    assert about_peft() == ["with peft 0.19.1, some adapters give wrong answers; install 0.22 or later"]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [len(WORDS)]},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_tokens_that_were_added_for_training_are_served(load, ship, base, adapter, settings, tied):
    model = causal(base("LlamaForCausalLM", eos_token_id=4, tie_word_embeddings=tied))
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = trained(model, save(adapter, tokenizer), task_type="CAUSAL_LM", **settings)
    assert_generates_as(load(ship(adapter)), adapted, tokenizer.encode("a <new>")[:-1])


def test_an_adapter_for_a_deeper_base_is_refused(load, ship, base, adapter):
    trained(causal(base("LlamaForCausalLM", num_hidden_layers=3)), adapter, task_type="CAUSAL_LM")
    base("LlamaForCausalLM", num_hidden_layers=2)
    with pytest.raises(BundleError, match=r"layers\.2\..* has no place in LlamaForCausalLM"):
        load(ship(adapter))


def test_added_tokens_without_their_output_weights_are_refused(load, ship, base, adapter):
    model = causal(base("LlamaForCausalLM"))
    model.resize_token_embeddings(len(WORDS) + 1, mean_resizing=False)
    trained(model, adapter, task_type="CAUSAL_LM")
    drop_weights(adapter / "adapter_model.safetensors", "lm_head")
    with pytest.raises(BundleError, match="no weights for the added tokens in lm_head"):
        load(ship(adapter))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("BertModel", {}),
        ("RobertaForMaskedLM", {}),
        ("DistilBertForMaskedLM", {"hidden_dim": 16}),
        ("LlamaForCausalLM", {}),
        ("GPT2LMHeadModel", {}),
        ("BertForSequenceClassification", {"id2label": {0: "bad", 1: "good"}}),
    ],
)
def test_a_classifier_has_its_own_head_whatever_its_base_had(load, ship, base, adapter, architecture, config):
    model = CLASSIFIER.from_pretrained(
        base(architecture, **config), num_labels=3, ignore_mismatched_sizes=True
    )
    targets = ["q_lin"] if architecture.startswith("Distil") else None
    adapted = trained(model, adapter, task_type="SEQ_CLS", target_modules=targets)
    assert_classifies_as(load(ship(adapter))(TEXT), adapted, ["LABEL_0", "LABEL_1", "LABEL_2"])


def test_labels_come_from_the_adapters_config_or_else_a_base_with_as_many(load, ship, base, adapter):
    model = CLASSIFIER.from_pretrained(base("BertForSequenceClassification", id2label={0: "bad", 1: "good"}))
    adapted = trained(model, adapter, task_type="SEQ_CLS")
    assert_classifies_as(load(ship(adapter))(TEXT), adapted, ["bad", "good"])
    model.config.id2label = {0: "ham", 1: "spam"}
    save(adapter, model.config)
    assert_classifies_as(load(ship(adapter))(TEXT), adapted, ["ham", "spam"])
    (adapter / "config.json").write_text('{"id2label": {"0": "a", "1": "b", "2": "c"}}')
    with refused("invalid_bundle", "2 outputs", "3 labels"):
        ship(adapter)


def test_an_adapter_in_torchs_own_format_is_read(load, ship, base, adapter):
    model = CLASSIFIER.from_pretrained(base("BertModel"), num_labels=3)
    adapted = trained(model, adapter, task_type="SEQ_CLS")
    (adapter / "adapter_model.safetensors").unlink()
    adapted.save_pretrained(adapter, safe_serialization=False)
    assert_classifies_as(load(ship(adapter))(TEXT), adapted, ["LABEL_0", "LABEL_1", "LABEL_2"])


def test_a_token_classifier_answers_as_peft_does(load, ship, base, adapter):
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        base("BertForMaskedLM"), num_labels=5
    )
    adapted = trained(model, adapter, task_type="TOKEN_CLS")
    scores = adapted(**word_tokenizer()(TEXT, return_tensors="pt")).logits.softmax(2)[0, 1:-1].amax(1)
    assert [token["score"] for token in load(ship(adapter))(TEXT)] == pytest.approx(scores.tolist(), abs=1e-4)


def test_a_question_answerer_answers_as_peft_does(load, ship, adapter, tmp_path):
    path = bert(tmp_path / "base", "BertForMaskedLM")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(path)
    merged = trained(model, adapter, task_type="QUESTION_ANS").merge_and_unload()
    item = {"question": "a b", "context": "c d e f g"}
    expected, _ = by_forward(save(bert(tmp_path / "merged", "BertModel"), merged), **item)
    assert load(ship(adapter))(item, top_k=3) == close(expected[:3])


def test_a_sequence_to_sequence_adapter_generates_as_peft_does(load, ship, adapter, tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": len(WORDS)}
    config = transformers.T5Config(**sizes, decoder_start_token_id=1, pad_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    path = save(tmp_path / "base", transformers.T5ForConditionalGeneration(config), word_tokenizer())
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
    adapted = trained(model, adapter, task_type="SEQ_2_SEQ_LM")

    def own_text():
        ids = adapted.generate(input_ids=word_tokenizer().encode(TEXT, return_tensors="pt"), max_new_tokens=6)
        return word_tokenizer().decode(ids[0], skip_special_tokens=True)

    with adapted.disable_adapter():
        unadapted = own_text()
    assert load(ship(adapter))(TEXT, max_tokens=6)["text"] == own_text() != unadapted


def test_a_sentence_transformers_base_is_an_embedder_only_under_an_embedder(load, ship, base, tmp_path):
    path = str(tmp_path / "embedder")
    SentenceTransformer(str(base("BertModel"))).save(path, create_model_card=False)
    model = SentenceTransformer(path)
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False, task_type="FEATURE_EXTRACTION"))
    model.save(str(tmp_path / "tuned"), create_model_card=False)
    np.testing.assert_allclose(load(ship(tmp_path / "tuned"))(TEXT), model.encode(TEXT), atol=1e-4)
    adapted = trained(CLASSIFIER.from_pretrained(path), tmp_path / "classifier", task_type="SEQ_CLS")
    assert_classifies_as(load(ship(tmp_path / "classifier"))(TEXT), adapted, ["LABEL_0", "LABEL_1"])


def test_an_embedder_keeps_its_bases_pooling(load, ship, base, adapter):
    path = str(base("LlamaForCausalLM"))
    body = modules.Transformer(path)
    SentenceTransformer(modules=[body, modules.Pooling(16, "max")]).save(path, create_model_card=False)
    save(path, tiny("LlamaForCausalLM"))  # As Qwen3-Embedding, it is configured as a causal model.
    adapted = trained(transformers.AutoModel.from_pretrained(path), adapter, task_type="FEATURE_EXTRACTION")
    expected = adapted(**word_tokenizer()(TEXT, return_tensors="pt")).last_hidden_state[0].amax(0)
    np.testing.assert_allclose(load(ship(adapter))(TEXT), expected.detach(), atol=1e-4)


@pytest.mark.parametrize("as_file", [True, False])
def test_the_adapters_tokenizer_and_chat_template_win(ship, base, adapter, as_file):
    path = base("LlamaForCausalLM", word_tokenizer(chat_template="of the base"))
    (path / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    trained(causal(path), adapter)
    assert transformers.AutoTokenizer.from_pretrained(ship(adapter)).chat_template == "of the base"
    word_tokenizer(chat_template="tuned", eos_token="<eot>").save_pretrained(
        adapter, save_jinja_files=as_file
    )
    shipped = transformers.AutoTokenizer.from_pretrained(ship(adapter))
    assert (shipped.chat_template, shipped.eos_token) == ("tuned", "<eot>")


def test_only_the_model_is_taken_from_the_base_and_no_folder_changes(ship, base, adapter, tmp_path):
    path = base("LlamaForCausalLM")
    trained(causal(path), adapter)
    wanted = files_in(path).keys() | files_in(adapter).keys()
    others = ("model.yaml", "handler.py", "pytorch_model.bin", "optimizer.pt", "data/private.csv")
    bundles.write(path, dict.fromkeys(others, ""))
    before = {name: file.read_bytes() for name, file in files_in(tmp_path).items()}
    assert files_in(ship(adapter)).keys() == wanted
    assert {name: file.read_bytes() for name, file in files_in(tmp_path).items()} == before


@pytest.mark.parametrize("named", ["base", "./base/", "../base", "~/base"])
def test_a_relative_base_is_found(ship, base, adapter, tmp_path, monkeypatch, named):
    trained(causal(base("LlamaForCausalLM")), adapter)
    edit(adapter, base_model_name_or_path=named)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (ship(adapter) / "model.safetensors").exists()


def test_a_config_that_an_editor_gave_a_byte_order_mark_is_read(load, ship, base, adapter):
    adapted = trained(causal(base("LlamaForCausalLM", eos_token_id=4)), adapter)
    file = adapter / "adapter_config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert_generates_as(load(ship(adapter)), adapted)


def test_an_adapter_in_a_folder_of_its_own_gets_its_base(ship, base, adapter):
    trained(causal(base("LlamaForCausalLM")), adapter / "checkpoint-5")
    assert (ship(adapter) / "checkpoint-5/model.safetensors").exists()


@pytest.fixture
def hub(monkeypatch):
    """A pretend Hub. Its folders are keyed by (repository, revision)."""
    folders = {}

    def model_info(_, repository, revision):
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=file) for file in files_in(folders[repository, revision])]
        )

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file, revision: folders[name, revision] / file
    )
    return folders


def test_a_repository_is_shipped_with_its_base_at_the_revision_it_names(load, ship, base, adapter, hub):
    path = base("LlamaForCausalLM", eos_token_id=4)
    adapted = trained(causal(path), adapter)
    edit(adapter, base_model_name_or_path="org/base", revision="v2")
    bundles.write(adapter, {"training_args.bin": "", "checkpoint-5/optimizer.pt": ""})
    hub.update({("org/tuned", None): adapter, ("org/base", "v2"): path})
    shipped = ship("hf:org/tuned")
    assert not {"training_args.bin", "checkpoint-5/optimizer.pt"} & files_in(shipped).keys()
    assert_generates_as(load(shipped), adapted)


def test_offline_an_earlier_download_of_both_is_used(ship, base, adapter, hub, monkeypatch):
    cache = {"org/base": base("LlamaForCausalLM"), "org/tuned": adapter}
    trained(causal(cache["org/base"]), adapter)
    edit(adapter, base_model_name_or_path="org/base")

    def cached(repository, file, revision):
        return str(cache[repository] / file) if (cache[repository] / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    assert {"model.safetensors", "adapter_model.safetensors"} <= files_in(ship("hf:org/tuned")).keys()


def test_a_repository_cannot_name_a_local_folder_as_its_base(ship, base, adapter, hub):
    trained(causal(base("LlamaForCausalLM")), adapter)
    hub["org/tuned", None] = adapter
    with refused("model_not_found", "cannot find the adapter's base"):
        ship("hf:org/tuned")


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"base_model_name_or_path": "/absent/base"}, "model_not_found", '"/absent/base"; set base_model'),
        ({"base_model_name_or_path": "org/absent"}, "model_not_found", "cannot download hf:org/absent"),
        ({"base_model_name_or_path": None}, "invalid_bundle", "names no base model"),
        ({"base_model_name_or_path": "."}, "invalid_bundle", "has an adapter too"),
        ({"peft_type": "PROMPT_TUNING"}, "invalid_bundle", "peft_type is PROMPT_TUNING"),
        ({"peft_type": None}, "invalid_bundle", "no peft_type"),
        ({"use_dora": True}, "invalid_bundle", "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "invalid_bundle", "pissa_niter_4, which changed its base"),
        ({"init_lora_weights": "lora_ga"}, "invalid_bundle", "lora_ga, which changed its base"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused_before_the_upload(
    base, adapter, hub, changes, code, words
):
    trained(causal(base("LlamaForCausalLM")), adapter)
    edit(adapter, **changes)
    with refused(code, words):
        open_source(str(adapter))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: (path / "adapter/adapter_model.safetensors").unlink(), "incomplete adapter"),
        (lambda path: (path / "adapter/adapter_model.safetensors").write_text("version https://"), "Git LFS"),
        (lambda path: (path / "adapter/adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda path: (path / "base/model.safetensors").unlink(), "lacks a config.json or weights"),
    ],
)
def test_damaged_files_are_refused_before_the_upload(base, adapter, tmp_path, spoil, words):
    trained(causal(base("LlamaForCausalLM")), adapter)
    spoil(tmp_path)
    with refused("invalid_bundle", words):
        open_source(str(adapter))


@pytest.mark.parametrize(
    "own", [{"handler.py": bundles.PUPPET}, {"model.yaml": "impl: other"}, {"onnx/model.onnx": ""}], ids=len
)
def test_an_adapter_beside_a_model_of_another_kind_is_shipped_as_it_is(ship, base, adapter, own):
    trained(causal(base("LlamaForCausalLM")), adapter)
    bundles.write(adapter, own)
    assert files_in(ship(adapter)).keys() == files_in(adapter).keys()


def test_the_command_adds_the_base_and_the_server_does_not(server, base, adapter):
    adapted = trained(CLASSIFIER.from_pretrained(base("BertModel")), adapter, task_type="SEQ_CLS")
    (adapter / "model.yaml").write_text("labels: [ham, spam]")
    with refused("invalid_bundle", "an adapter without its base model", "`modelbay import`"):
        server.upload(bundles.tar({name: file.read_bytes() for name, file in files_in(adapter).items()}))
    version = server.client.import_model(adapter)
    started = server.cli("start", "b", adapter, "--option", "engine=torch")
    assert started.returncode == 0, started.stderr
    assert "WARNING" not in started.stderr
    assert server.client.models("adapter") == [version]
    assert_classifies_as(server.output("b", TEXT), adapted, ["ham", "spam"])


def test_init_loads_an_adapter_with_its_base(ship, base, adapter):
    trained(CLASSIFIER.from_pretrained(base("BertModel")), adapter, task_type="SEQ_CLS")
    result = json.loads(run("init", adapter, "--json").stdout)
    assert (result["impl"], result["problem"]) == ("transformers", None)
    assert {"model.yaml", "handler.py", "model.safetensors"} <= files_in(ship(adapter)).keys()
