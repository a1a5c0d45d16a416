"""Every layout of files that transformers loads is downloaded, recognised and loaded here too."""

import json
from types import SimpleNamespace

import huggingface_hub
import pytest
import sentencepiece
import torch
import transformers

from backends.errors import BundleError
from backends.messages import Distro
from backends.plugins.catalog import Catalog
from serving.client import hub, sources
from tests import bundles
from tests.backends.tiny_models import save, tiny, word_tokenizer
from tests.servers import refused

INDEX = "model.safetensors.index.json"


def greedy_ids(model, ids):
    return model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, len(ids) :].tolist()


def generated_ids(model, item):
    return model(item, temperature=0, max_tokens=4, token_ids=True)["token_ids"]


def sharded(path, prefix):
    model = tiny("LlamaForCausalLM")
    model.save_pretrained(save(path, word_tokenizer()), max_shard_size="4KB")
    for shard in path.glob("model-*.safetensors"):
        target = path / shard.name.replace("model-", prefix)
        target.parent.mkdir(exist_ok=True)
        shard.rename(target)
    (path / INDEX).write_text((path / INDEX).read_text().replace('"model-0', f'"{prefix}0'))
    return model


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Takes a folder for a repository on the Hub. Gives the files that were fetched from it."""

    def download_from(path, statuses=(), changed=None):
        names = [each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file()]
        listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

        def fetch(repository, file, revision):
            if file in statuses:  # As the library reports a mirror's answer.
                cause = OSError()
                cause.response = SimpleNamespace(status_code=statuses[file])
                raise FileNotFoundError(f"no answer for {file}") from cause
            snapshot = tmp_path / ("newer" if file == changed else "cache")
            return bundles.write(snapshot, {file: (path / file).read_bytes()}) / file

        monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: listing)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
        _, files = hub.download("org/name")
        assert all(file.is_file() for file in files.values())
        return set(files)

    return download_from


@pytest.mark.parametrize("prefix", ["consolidated-", "model.safetensors-", "weights/part-"])
def test_shards_may_have_any_names_that_the_index_lists(load, download, tmp_path, prefix):
    own = sharded(tmp_path / "m", prefix)
    (tmp_path / "m/other-format.safetensors").write_bytes(b"not wanted")
    assert "other-format.safetensors" not in download(tmp_path / "m")
    assert generated_ids(load(tmp_path / "cache"), [5, 6]) == greedy_ids(own, [5, 6])


def test_the_config_may_name_the_weights(load, download, tmp_path):
    path = save(tmp_path / "m", own := tiny("LlamaForCausalLM"), word_tokenizer())
    (path / "model.safetensors").rename(path / "final.safetensors")
    config = json.loads((path / "config.json").read_text()) | {"transformers_weights": "final.safetensors"}
    (path / "config.json").write_text(json.dumps(config))
    download(path)
    assert generated_ids(load(tmp_path / "cache"), [5, 6]) == greedy_ids(own, [5, 6])


def test_only_the_index_that_transformers_reads_must_be_complete(load, tmp_path):
    own = sharded(path := tmp_path / "m", "part-")
    next(path.glob("part-*")).unlink()
    with pytest.raises(BundleError, match="names weights that are missing: part-"):
        load(path)
    stale = (path / INDEX).read_text()
    own.save_pretrained(path)
    (path / INDEX).write_text(stale)
    assert generated_ids(load(path), [5, 6]) == greedy_ids(own, [5, 6])


@pytest.mark.parametrize(
    ("files", "impl"),
    [
        ({"handler.py": "class Model: ..."}, "python"),
        ({"onnx/model.onnx": bundles.onnx_model().SerializeToString()}, "onnx"),
    ],
)
def test_shards_with_other_names_leave_a_folder_to_the_runtime_that_had_it(tmp_path, files, impl):
    sharded(path := tmp_path / "m", "part-")
    names = [each.relative_to(path).as_posix() for each in bundles.write(path, files).rglob("*.*")]
    assert Catalog().identify(path, names, "", {})[0] == impl
    assert Catalog().identify(path, names, "transformers", {})[0] == "transformers"


def test_a_download_has_all_that_bears_on_the_answers(download, folder):
    wanted = {
        "config.json": "{}",
        "model.safetensors": "",
        "adapter_config.json": "{}",
        "adapter_model.safetensors": "",
        "additional_chat_templates/tool_use.jinja": "",
        "modules.json": json.dumps([{"path": ""}, {"path": "pooling"}]),
        "pooling/config.json": "{}",
        "query_0_Dense/model.safetensors": "",
        "tokenizer.model": "",
    }
    others = ["pytorch_model.bin", "adapter_model.bin", "onnx/model.onnx", "query_0_Dense/pytorch_model.bin"]
    assert download(folder(wanted | dict.fromkeys(others, ""))) == wanted.keys()


def test_a_download_leaves_out_what_training_left(download, folder):
    wanted = {"config.json": "{}", "model.safetensors": ""}
    others = ["checkpoint_500_best/optimizer.pt", "gguf_4_bit/model.gguf"]
    assert download(folder(wanted | dict.fromkeys(others, ""))) == wanted.keys()


MIRRORED = {
    "config.json": "{}",
    "model.safetensors": "",
    "vocab.txt": "",
    "handler.py": "",
    ".gitattributes": "",
}


def test_a_file_that_a_mirror_lists_and_lacks_is_left_out_with_a_warning(download, folder, caplog):
    assert download(folder(MIRRORED), {".gitattributes": 404}) == MIRRORED.keys() - {".gitattributes"}
    assert caplog.messages == ["hf:org/name lists files that it does not have: .gitattributes"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"statuses": {"config.json": 404}}, "the hub lists config.json but does not have it"),
        ({"statuses": {"model.safetensors": 404}}, "the hub lists model.safetensors but does not have it"),
        ({"statuses": {"vocab.txt": 404}}, "the hub lists vocab.txt but does not have it"),
        ({"statuses": {"handler.py": 404}}, "the hub lists handler.py but does not have it"),
        ({"statuses": {".gitattributes": 503}}, "no answer for .gitattributes"),
        ({"statuses": {".gitattributes": 403}}, "no answer for .gitattributes"),
        ({"changed": "vocab.txt"}, "the repository changed meanwhile"),
    ],
)
def test_a_download_that_would_be_incomplete_or_mixed_fails(download, folder, fault, cause):
    with refused("model_not_found", f"cannot download hf:org/name: {cause}"):
        download(folder(MIRRORED), **fault)


def test_the_index_of_another_format_is_not_fetched(download, folder):
    other = "pytorch_model.bin.index.json"
    assert download(folder(MIRRORED | {other: "{}"}), {other: 404}) == MIRRORED.keys()


def test_a_repository_without_a_config_is_downloaded(download, folder):
    assert download(folder({"onnx/model.onnx": "", "onnx/model_int8.onnx": ""})) == {"onnx/model.onnx"}


def test_of_several_chat_templates_the_default_is_used(load, tmp_path):
    templates = {"default": "b {{ messages[0].content }}", "tool_use": "c"}
    path = save(tmp_path / "m", own := tiny("LlamaForCausalLM"), word_tokenizer(chat_template=templates))
    messages = [{"role": "user", "content": "a"}]
    assert generated_ids(load(path), messages) == greedy_ids(own, [6, 5])
    (path / "chat_template.jinja").unlink()
    model = load(path)
    assert model.pipeline.runner.facts["chat"] is False
    assert "no chat template" in model.refusal(messages)


def test_a_tokenizer_may_be_only_a_sentencepiece_file(load, tmp_path):
    path, text = save(tmp_path / "m", own := tiny("LlamaForCausalLM")), "the cat sat on the mat"
    with (path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=file, model_type="bpe", vocab_size=20, minloglevel=2
        )
    (path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    ids = transformers.AutoTokenizer.from_pretrained(path).encode(text)
    assert len(set(ids)) > 3
    assert generated_ids(load(path), text) == greedy_ids(own, ids)


def test_code_that_the_folder_names_and_that_is_not_run_gives_a_warning(load, tmp_path):
    path = save(tmp_path / "m", tiny("BertModel"), word_tokenizer())
    assert "warnings" not in load(path).pipeline.runner.facts
    save(path, tiny("BertModel", auto_map={"AutoModel": "own.Model"}))
    [warning] = load(path).pipeline.runner.facts["warnings"]
    assert "trust_remote_code" in warning


def test_a_classifier_with_the_default_two_labels_has_none_in_its_config(load, tmp_path):
    path = save(tmp_path / "m", own := tiny("BertForSequenceClassification"), word_tokenizer())
    assert "id2label" not in (path / "config.json").read_text()
    scores = own(torch.tensor([[0, 5, 2]])).logits.softmax(1)[0].tolist()
    model = load(path)
    answer = model("a")
    assert {entry["label"]: entry["score"] for entry in answer} == pytest.approx(
        {"LABEL_0": scores[0], "LABEL_1": scores[1]}, abs=1e-4
    )
    model.tune(threshold=0.5)
    assert model("a") == answer[:1]
    assert load(path, worker={"distro": Distro(threshold=0.5)})("a") == answer[:1]


def test_a_repository_of_several_gguf_files_is_not_downloaded_whole(download, tmp_path):
    path = bundles.write(tmp_path / "m", {"m-Q4_K_M.gguf": "", "m-Q8_0.gguf": "", "README.md": ""})
    with refused(
        "invalid_input", "as in hf:org/name/m-Q4_K_M.gguf; the repository has m-Q4_K_M.gguf, m-Q8_0.gguf"
    ):
        download(path)
    assert not (tmp_path / "cache").exists()
    (path / "m-Q8_0.gguf").unlink()
    assert download(path) == {"m-Q4_K_M.gguf", "README.md"}


@pytest.mark.parametrize(
    ("address", "asked"),
    [
        ("org/name/m.gguf", ("org/name", "m.gguf", None)),
        ("org/name/q4/m.gguf@refs/pr/1", ("org/name", "q4/m.gguf", "refs/pr/1")),
    ],
)
def test_an_address_may_name_one_file(monkeypatch, tmp_path, address, asked):
    def fetch(repository, file, revision):
        assert (repository, file, revision) == asked
        return bundles.write(tmp_path / "cache", {file: b"GGUF"}) / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    upload = sources.open_source(f"hf:{address}")
    assert (upload.filename, b"".join(upload.chunks)) == ("m.gguf", b"GGUF")
    assert not hub.names_file("org/name@refs/pr/1")
