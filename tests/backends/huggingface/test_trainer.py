"""The folders that a real Trainer writes."""

import peft
import pytest
import transformers
from rich.filesize import decimal

from backends.errors import BundleError
from backends.huggingface.trainer import warnings_about
from serving.client.sources import files_in, open_source
from tests import bundles
from tests.backends.huggingface.test_adapters import TEXT, assert_classifies_as
from tests.backends.tiny_models import save, tiny, word_tokenizer
from tests.servers import refused
from tests.serving.cli.test_warnings import warned

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
LABELS = ["LABEL_0", "LABEL_1"]


def train(model, output, tokenizer, labels=1):
    """Leaves checkpoint-5 and checkpoint-10 in `output`, and gives the Trainer."""
    arguments = transformers.TrainingArguments(
        output, max_steps=10, save_steps=5, learning_rate=0.01, disable_tqdm=True, use_cpu=True
    )
    rows = [{"input_ids": [0, 5, 2], "labels": labels}]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    model.eval()
    return trainer


def classifier(kind, tmp_path):
    base = save(tmp_path / "base", tiny("BertModel"), word_tokenizer())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")) if kind == "lora" else model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_the_command_says_how_much_of_a_checkpoint_is_optimiser_state(server, tmp_path, kind):
    train(classifier(kind, tmp_path), tmp_path / "out", word_tokenizer())
    checkpoint = tmp_path / "out/checkpoint-10"
    state, naming = warned(server.cli("import", checkpoint))
    version = server.client.model("checkpoint-10")
    size = (checkpoint / "optimizer.pt").stat().st_size
    assert state.startswith(f"{decimal(size)} of its {decimal(version['size'])} is optimiser state")
    assert state.endswith("give its folder to `modelbay import` with `--exclude optimizer.pt`")
    assert "`--name`" in naming
    assert warned(server.cli("import", checkpoint, "--name", kind)) == [state]
    assert warned(server.cli("import", checkpoint, "--name", kind, "--exclude", "optimizer.pt")) == []
    assert server.client.model(kind)["size"] == version["size"] - size


@pytest.mark.slow
def test_a_checkpoint_is_imported_whole(server, tmp_path, name):
    train(classifier("plain", tmp_path), tmp_path / "out", word_tokenizer())
    checkpoint = tmp_path / "out/checkpoint-10"
    whole = bundles.tar({file.name: file.read_bytes() for file in checkpoint.iterdir()})
    assert server.client.import_model(checkpoint)["digest"] == server.upload(whole, name=name)["digest"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "lora"])
def test_checkpoints_and_the_final_model_answer_as_trained(load, ship, tmp_path, kind):
    output = tmp_path / "out"
    trainer = train(classifier(kind, tmp_path), output, word_tokenizer())
    assert_classifies_as(load(ship(output / "checkpoint-10"))(TEXT), trainer.model, LABELS)
    save(output, word_tokenizer(), trainer.model.config)
    with refused("invalid_bundle", "no final model", f"{output}/checkpoint-10"):
        open_source(str(output))

    trainer.save_model()
    shipped = ship(output)
    assert_classifies_as(load(shipped)(TEXT), trainer.model, LABELS)
    [warning] = warnings_about({name: file.stat().st_size for name, file in files_in(shipped).items()})
    assert "`modelbay import` with `--exclude 'checkpoint-*'`" in warning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "labels"),
    [
        ("BertForSequenceClassification", 1),
        ("LlamaForSequenceClassification", 1),
        ("LlamaForCausalLM", [0, 5, 2]),
    ],
)
def test_a_checkpoint_without_a_tokenizer_is_refused(load, tmp_path, architecture, labels):
    train(tiny(architecture), tmp_path / "out", None, labels)
    with pytest.raises(BundleError, match=r"no tokenizer; add it with `tokenizer.save_pretrained"):
        load(tmp_path / "out/checkpoint-10")


@pytest.mark.slow
def test_an_adapters_checkpoint_without_a_tokenizer_has_its_bases(load, ship, tmp_path):
    trainer = train(classifier("lora", tmp_path), tmp_path / "out", None)
    assert_classifies_as(load(ship(tmp_path / "out/checkpoint-10"))(TEXT), trainer.model, LABELS)


def test_deepspeeds_state_is_counted_and_other_optimisers_are_not():
    sizes = {"model.safetensors": 1000, "global_step5/optim_states.pt": 3000, "trainer_state.json": 0}
    [warning] = warnings_about(sizes)
    assert warning.startswith("3.0 kB of its 4.0 kB")
    assert "--exclude 'global_step*'" in warning
    assert warnings_about({"handler.py": 1, "optimizer.pt": 1}) == []


def test_nobody_is_advised_to_leave_out_the_checkpoint_that_is_served():
    files = ("handler.py", "checkpoint-5/model.safetensors", "checkpoint-5/trainer_state.json")
    assert warnings_about(dict.fromkeys(files, 1)) == []


@pytest.mark.slow
def test_fsdps_copy_of_an_adapter_is_not_taken_for_its_base(ship, tmp_path):
    classifier("lora", tmp_path).save_pretrained(tmp_path / "out")
    bundles.write(tmp_path / "out", {"pytorch_model_fsdp.bin": "", "optimizer.bin": ""})
    assert (ship(tmp_path / "out") / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("optimizer.pt", {"model.pt", "checkpoint-5/model.pt"}),
        ("checkpoint-*", {"model.pt", "optimizer.pt"}),
        ("./checkpoint-5/", {"model.pt", "optimizer.pt"}),
        ("checkpoint-5/*.pt", {"model.pt", "optimizer.pt"}),
    ],
)
def test_a_pattern_leaves_out_files_and_folders(ship, folder, pattern, kept):
    files = ("model.pt", "optimizer.pt", "checkpoint-5/model.pt", "checkpoint-5/optimizer.pt")
    source = folder(dict.fromkeys(files, ""))
    assert files_in(ship(source, pattern)).keys() == kept
    with refused("invalid_input", "--exclude is for a folder"):
        open_source(str(source / "model.pt"), pattern)
