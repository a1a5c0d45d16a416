"""Load the runner for a Hugging Face model's task, and warm it up."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import msgspec
import torch
import transformers
from transformers.models.auto import modeling_auto

from backends.errors import BundleError
from backends.execution.comparing import difference
from backends.execution.failures import explain
from backends.execution.outputs import has_non_finite, to_json
from backends.huggingface import adapters, checkpoints, folder, models, onnx_engine
from backends.language.decision.runner import Decider
from backends.language.embedding import fused_layers
from backends.language.generation.engines import load_folder
from backends.language.generation.runner import Generator
from backends.plugins.base import Bundle
from backends.plugins.context import Context, apply_distro
from backends.plugins.runner import Runner
from backends.runtimes.transformers import (
    detection,
    packages,
    tasks,
    timm_folder,
    traced_classifier,
    zero_shot,
)
from backends.runtimes.transformers.image_to_text import ImageToText
from backends.runtimes.transformers.question_answering import QuestionAnswerer
from backends.runtimes.transformers.text_to_text import TextToText


def load(bundle: Bundle, context: Context) -> Runner:
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    config = folder.read_config(bundle)
    task = detection.choose_task(_requested_task(context), bundle, config)
    with packages.explaining_missing(), ExitStack() as loading:
        if timm_folder.is_timm_config(config):
            packages.require("timm", "torchvision")
            loading.enter_context(timm_folder.as_transformers_reads_it(config, context))
        runner = _load_runner(task, bundle, config, detection.architecture_of(config), context)
    before = _sample_answer(runner, context)  # The first call is the slow one.

    def changed(tolerance: float) -> str | None:
        try:
            return difference(_sample_answer(runner, context), before, tolerance)
        except Exception as error:
            return explain(error)

    if dropped := context.options["drop_modules"]:
        models.drop_modules(runner.model, dropped)
        if change := changed(1e-6):
            raise BundleError(f"options.drop_modules changes the model's answer: {change}")
    facts = _choose_engine(runner, context, lambda: changed(1e-4))
    if warnings := [*_folder_warnings(bundle, context), *runner.facts.get("warnings", ())]:
        facts["warnings"] = warnings
        print(*warnings, sep="\n", file=sys.stderr)
    runner.facts = {**runner.facts, **facts}
    runner.takes_tensors = False
    return runner  # type: ignore[no-any-return]


def _choose_engine(runner: Any, context: Context, changed: Callable[[], str | None]) -> dict[str, Any]:
    """Move the model to ONNX Runtime if that suits it, and return the `facts` to report."""
    if isinstance(runner, Generator):  # It has its engine already.
        return {}
    engine = context.options["engine"]
    precision = context.options["precision"]
    if engine == "openvino" and precision != "bfloat16":
        raise BundleError(
            "`engine: openvino` is for text generation, or `precision: bfloat16`; leave options.engine out"
        )
    if engine in ("torch", "onnx") and precision == "bfloat16":
        raise BundleError("`precision: bfloat16` runs on the openvino engine; leave options.engine out")
    if engine == "torch" and precision == "int8":
        raise BundleError("`precision: int8` runs on the onnx engine; leave options.engine out")
    if isinstance(runner, tasks.ImageClassifier):
        return onnx_engine.choose(context, lambda: traced_classifier.install(runner, context, changed))
    if getattr(runner, "tokenizer", None) is None and not onnx_engine.is_forced(context):
        return {}
    return onnx_engine.choose(context, lambda: fused_layers.install(runner, context, changed))


def _folder_warnings(bundle: Bundle, context: Context) -> Iterator[str]:
    """Yield warnings about files in the folder that may not be used as their author meant."""
    if folder.has_decision_engine(bundle):  # It reads the folder in its own way.
        return
    if folder.read_config(bundle).get("auto_map") and not context.options["trust_remote_code"]:
        yield (
            "config.json names the model's own code, but transformers' built-in model is run, which may "
            "answer differently; if you trust that code, set `options.trust_remote_code: true`"
        )
    if context.options["apply_adapter"]:
        yield from adapters.warnings_about(bundle)
    if "alphabet.json" in bundle.files and any(file.startswith("language_model/") for file in bundle.files):
        yield "the n-gram model in language_model/ is not used; speech is decoded greedily"


def _requested_task(context: Context) -> str | None:
    return context.options["task"] or context.task


def _takes_pictures(config: dict[str, Any], architecture: str, context: Context) -> bool:
    """A model that also loads as a plain causal one is served for text alone, if its task says just that."""
    requested = _requested_task(context)
    if requested == detection.WITH_PICTURES:
        return True
    if architecture.endswith(folder.CAUSAL_ENDINGS) or not detection.is_image_text_model(
        config, architecture
    ):
        return False
    loads_as_causal = config.get("model_type") in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return requested is None or not loads_as_causal


def _load_runner(
    task: str, bundle: Bundle, config: dict[str, Any], architecture: str, context: Context
) -> Any:
    if task in detection.PIPELINES:
        return _load_pipeline(detection.PIPELINES[task], architecture, context)
    if task == "question-answering":
        return QuestionAnswerer(context)
    if task == "text2text-generation":
        return TextToText(_requested_task(context), context)
    if task == "image-to-text":
        return ImageToText(context)
    if task == "text-generation":
        with_pictures = _takes_pictures(config, architecture, context)
        return Generator(load_folder(context, with_pictures=with_pictures), context)
    if task == "decision":
        if folder.has_decision_engine(bundle):
            default_scorer = "checkpoint"
        elif architecture.endswith("ForSequenceClassification"):
            default_scorer = "nli"
        else:
            default_scorer = "causal"
        scorer = context.options["scorer"] or default_scorer
        if scorer == "nli" and zero_shot.entailment_index(context.labels) is not None:
            return zero_shot.NliDecider(context)
        return Decider(scorer, context)
    from backends.language.embedding import encoders  # sentence-transformers takes seconds to import.

    if task == "rerank":
        if (
            not architecture.endswith(("ForSequenceClassification", *folder.CAUSAL_ENDINGS))
            and detection.saved_model_type(bundle) != "CrossEncoder"
        ):
            raise BundleError(
                f"{architecture} has no trained head to score with, so its ranking would be random"
            )
        return encoders.Reranker(context)
    is_vision_only = timm_folder.is_timm_config(config) or (
        "preprocessor_config.json" in bundle.files and not {"vocab_size", "text_config"} & config.keys()
    )
    if is_vision_only and "modules.json" not in bundle.files:
        return encoders.PictureEmbedder(context)
    return encoders.SentenceEmbedder(context)


def _load_pipeline(runner: type[tasks.PipelineRunner], architecture: str, context: Context) -> Runner:
    model, _ = models.load(
        runner.auto_class(architecture) or next(iter(runner.architectures.values())), context
    )
    if runner.has_labels:
        known = model.config.id2label
        if not context.labels:  # config.json leaves out the default, LABEL_0 and LABEL_1.
            context.labels = [known[index] for index in sorted(known)]
            apply_distro(context, context.threshold, None)
        if len(context.labels) != max(known) + 1:
            raise BundleError(f"the model gives {max(known) + 1} scores but has {len(context.labels)} labels")
        model.config.id2label = dict(enumerate(context.labels))
    pipeline = transformers.pipeline(
        runner.task,
        model=model,
        device=None if getattr(model, "hf_device_map", None) else context.device,
        trust_remote_code=context.options["trust_remote_code"],
        **dict.fromkeys(("config", *runner.parts), str(context.path)),
    )
    if "tokenizer" in runner.parts:
        models.check_tokenizer(pipeline.tokenizer)
    is_nli = runner is tasks.TextClassifier and zero_shot.entailment_index(context.labels) is not None
    if is_nli and not (context.path / "handler.py").is_file():  # A handler may use `candidate_labels` itself.
        runner = zero_shot.NliClassifier
    return runner(pipeline, context)


def _sample_answer(runner: Any, context: Context) -> Any:
    """Run the runner's sample input, deterministically, and return the output as JSON values."""
    context = copy.copy(context)
    context.parameters = (
        {"temperature": 0, "max_tokens": 2, "logprobs": 0}
        if isinstance(runner, Generator)
        else getattr(runner, "sample_parameters", {})
    )
    context.usage = {}
    [output] = runner.predict([runner.prepare(runner.sample(), context)], [context])
    if isinstance(output, Exception):
        raise output
    if has_non_finite(output) and (unset := checkpoints.unset_weights(runner.model)):
        raise checkpoints.missing_weights(unset)  # They were allowed to be absent, but are used after all.
    return msgspec.json.decode(to_json(output))
