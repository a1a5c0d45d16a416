"""Work out a Hugging Face model's task, and load its pipeline."""

import json
from typing import Any

import torch
import transformers

from backends.context import Context
from backends.errors import BundleError
from backends.options import unknown
from backends.runner import Runner
from backends.runtimes import transformers_tasks as tasks

_RUNNERS: dict[str, type[tasks.PipelineRunner]] = {
    runner.task: runner
    for runner in (
        tasks.TextClassifier,
        tasks.TokenClassifier,
        tasks.ImageClassifier,
        tasks.Detector,
        tasks.SpeechRecogniser,
    )
}
_SYNONYMS = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "detection": "object-detection",
    "speech-recognition": "automatic-speech-recognition",
}
_UNUSED_WHEN_SERVING = ("masked_spec_embed", "mask_token", "num_batches_tracked")


def load(context: Context) -> Runner:
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    trust = {"trust_remote_code": context.options["trust_remote_code"]}
    config = json.loads((context.path / "config.json").read_bytes())
    runner = _runner_for(context.task, config)
    model = _model(runner, config, context, trust)
    folder = str(context.path)
    pipeline = transformers.pipeline(
        runner.task,
        model=model,
        device=context.device,
        **dict.fromkeys(("config", *runner.parts), folder),
        **trust,
    )
    tokenizer = pipeline.tokenizer
    if "tokenizer" in runner.parts and len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        # transformers makes up an empty vocabulary, and every text would get the same answer.
        raise BundleError("the folder has no tokenizer; add it with `tokenizer.save_pretrained(folder)`")
    loaded = runner(pipeline, context)
    loaded.predict([loaded.prepare(loaded.sample(), context)], [context])  # The first call is the slow one.
    return loaded


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or [""])[0])


def _runner_for(task: str | None, config: dict[str, Any]) -> type[tasks.PipelineRunner]:
    if task in (None, "classification"):
        for runner in _RUNNERS.values():
            if runner.auto_class(_architecture(config)):
                return runner
        raise BundleError(
            f"{_architecture(config) or 'this model'} has no task that the transformers runtime serves "
            f"({', '.join(_RUNNERS)}); set `task` in model.yaml, or wrap it with `impl: python`"
        )
    name = _SYNONYMS.get(str(task), str(task))
    if name not in _RUNNERS:
        raise BundleError(unknown("task", name, _RUNNERS))
    return _RUNNERS[name]


def _model(
    runner: type[tasks.PipelineRunner], config: dict[str, Any], context: Context, trust: dict[str, bool]
) -> Any:
    auto_class = runner.auto_class(_architecture(config)) or next(iter(runner.architectures.values()))
    model, report = getattr(transformers, auto_class).from_pretrained(
        context.path, output_loading_info=True, **trust
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_UNUSED_WHEN_SERVING)):
        raise BundleError(
            f"the checkpoint has no weights for {', '.join(missing[:10])}, so its answers would be random; "
            f"it was not trained for {runner.task}"
        )
    if runner is not tasks.SpeechRecogniser:
        known = model.config.id2label
        context.labels = context.labels or [known[index] for index in sorted(known)]
        count = max(known) + 1
        if len(context.labels) != count:
            raise BundleError(f"the model gives {count} scores but has {len(context.labels)} labels")
        model.config.id2label = dict(enumerate(context.labels))
    return model
