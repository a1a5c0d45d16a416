"""The models, in the forms that the peers need."""

import json
import shutil
from pathlib import Path

from serving.client import hub

from .environments import HOME, installed, run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(repository: str) -> Path:
    _, files = hub.download(repository)
    return files["config.json"].parent


def copy_minilm_onnx(folder: Path) -> None:
    """Only the float32 graph, as Infinity prefers a quantised one if it finds one."""
    source = downloaded(MINILM_ONNX)
    for each in (*source.glob("*.json"), source / "vocab.txt", source / "onnx/model.onnx"):
        shutil.copyfile(each, folder / each.name)
    # The optimum engine truncates at this length, where the model's own library truncates at 256.
    config = json.loads((source / "config.json").read_text()) | {"max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(config))


def smol_gguf(kind: str) -> Path:
    """`kind` is F32, F16 or Q8_0."""
    path = HOME / f"smol-{kind.lower()}.gguf"
    if not path.exists():
        script, unfinished = Path(__file__).with_name("models") / "to_gguf.py", path.with_suffix(".part")
        run(installed("gguf") / "bin/python", script, downloaded(SMOL), unfinished, kind)
        unfinished.rename(path)
    return path
