"""Each peer's own environment, installed when it is first needed."""

import shutil
import subprocess
import sys
from pathlib import Path

HOME = Path(__file__).resolve().parents[2] / ".peers"
TORCH = "torch==2.13.0"
PIP = {
    "triton": ["nvidia-pytriton==0.7.0", "numpy==1.26.4"],
    "mosec": ["mosec==0.9.8"],
    "litserve": ["litserve==0.2.19"],
    "mlserver": ["mlserver==1.7.1", "uvloop==0.21.0", "httptools"],
    "torchserve": [TORCH, "torchserve==0.12.0", "torch-model-archiver==0.12.0", "pyyaml"],
    "infinity": [TORCH, "infinity-emb[server,torch,optimum]==0.0.78"],
    "gguf": ["gguf==0.19.0", "safetensors", "ml_dtypes"],
}
CONDA = {"wrk": ["wrk"], "llama": ["llama.cpp=*=cpu*"]}


def installed(name: str) -> Path:
    folder, wanted = HOME / name, (PIP | CONDA)[name]
    marker, listing = folder / ".installed", "\n".join(wanted) + "\n"
    if marker.exists() and marker.read_text() == listing:
        return folder
    print(f"installing {name}", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    if name in PIP:
        run(sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", *wanted)
    elif shutil.which("micromamba"):
        run("micromamba", "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", *wanted)
    else:
        raise RuntimeError(f"{name} comes from conda-forge; put micromamba on the PATH to install it")
    marker.write_text(listing)
    return folder


def run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {(done.stderr or done.stdout).strip()[-300:]}")
    return done.stdout
