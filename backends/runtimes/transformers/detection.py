"""Work out which task a Hugging Face model is served for."""

import difflib
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from backends.errors import BundleError
from backends.huggingface import folder
from backends.plugins.base import Bundle
from backends.plugins.options import unknown
from backends.runtimes.transformers import audio_classification, fill_mask, speech, tasks, timm_folder

PIPELINES: dict[str, type[tasks.PipelineRunner]] = {
    runner.task: runner
    for runner in (
        audio_classification.AudioClassifier,  # First, as some of its classes are named like the next one's.
        tasks.TextClassifier,
        tasks.TokenClassifier,
        tasks.ImageClassifier,
        tasks.Detector,
        speech.SpeechRecogniser,
        fill_mask.MaskFiller,
    )
}
WITH_PICTURES = "image-text-to-text"
_TASKS = (
    *PIPELINES,
    *("question-answering", "text2text-generation", "image-to-text"),
    *("embedding", "rerank", "text-generation", "decision"),
)
_SYNONYMS = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "detection": "object-detection",
    "speech-recognition": "automatic-speech-recognition",
    "text-ranking": "rerank",
    "generation": "text-generation",
    WITH_PICTURES: "text-generation",
    "zero-shot-classification": "decision",
    **dict.fromkeys(("summarization", "translation"), "text2text-generation"),
    **dict.fromkeys(folder.EMBEDDING_TASKS, "embedding"),
}
_WAY_OUT = "wrap it in a handler.py with `impl: python`"
_TYPO_SIMILARITY = 0.9  # Another task's name, such as video-classification, is nearly this close.
# Their questions are about a picture, a page or a table, which a text alone does not give.
_NOT_FOR_PLAIN_TEXT = ("Blip", "LayoutLM", "Lilt", "Lxmert", "MarkupLM", "Tapas", "Vilt", "VisualBert")
_CAPTIONERS = ("VisionEncoderDecoderModel", "BlipForConditionalGeneration")
# Their names end as those of a detector, or of a body without a head, do.
_FOR_OTHER_TASKS = {
    *modeling_auto.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MASK_GENERATION_MAPPING_NAMES.values(),
    *("BarkModel", "FastSpeech2ConformerModel", "VitsModel"),
}
_MODEL_TYPES = {
    "audio-classification": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "fill-mask": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "question-answering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "text2text-generation": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-to-text": ("vision-encoder-decoder", "blip", "git"),
}


def architecture_of(config: dict[str, Any]) -> str:
    if timm_folder.is_timm_config(config):
        return timm_folder.architecture(config)
    return str((config.get("architectures") or [""])[0])


def choose_task(requested: str | None, bundle: Bundle, config: dict[str, Any]) -> str:
    """The task that the user asked for, under its usual name, or else the one that the folder suits."""
    architecture = architecture_of(config)
    if requested is None or requested == "classification":
        return _detect_task(bundle, config, architecture)
    task = _SYNONYMS.get("translation" if requested.startswith("translation_") else requested, requested)
    if task not in _TASKS:
        if difflib.get_close_matches(task, [*_TASKS, *_SYNONYMS], n=1, cutoff=_TYPO_SIMILARITY):
            raise BundleError(unknown("task", task, [*_TASKS, *_SYNONYMS]))
        raise BundleError(
            f'the transformers runtime does not serve the task "{task}"; {_WAY_OUT}, or choose from: '
            + ", ".join(_TASKS)
        )
    if (
        task in _MODEL_TYPES
        and config.get("model_type") not in _MODEL_TYPES[task]
        and not config.get("auto_map")
    ):
        raise BundleError(
            f"{architecture or 'this model'} cannot be served for {task}; leave `task` out, or {_WAY_OUT}"
        )
    return task


def saved_model_type(bundle: Bundle) -> Any:
    """The sentence-transformers class that saved the folder, if it says."""
    name = "config_sentence_transformers.json"
    return folder.read_json(bundle, name).get("model_type") if name in bundle.files else None


def is_image_text_model(config: dict[str, Any], architecture: str) -> bool:
    known = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()
    return architecture in known and not config.get("is_encoder_decoder")


def _detect_task(bundle: Bundle, config: dict[str, Any], architecture: str) -> str:
    if folder.has_decision_engine(bundle):
        return "decision"
    labels = [*(config.get("id2label") or {}).values()]
    one_score = labels == ["LABEL_0"] and config.get("problem_type") != "regression"
    is_for_text = not audio_classification.AudioClassifier.auto_class(architecture)
    kind = saved_model_type(bundle)
    if kind == "CrossEncoder" or (
        one_score and is_for_text and architecture.endswith("ForSequenceClassification")
    ):
        return "rerank"
    if "modules.json" in bundle.files and kind in (None, "SentenceTransformer"):
        return "embedding"
    if kind == "SparseEncoder" and architecture.endswith("ForMaskedLM"):
        raise BundleError(f"the transformers runtime does not serve sparse embeddings; {_WAY_OUT}")
    if architecture in _FOR_OTHER_TASKS:
        raise _no_task(architecture)
    for task, runner in PIPELINES.items():
        if runner.auto_class(architecture):
            return task
    is_answerer = architecture.endswith(("ForQuestionAnswering", "ForQuestionAnsweringSimple"))
    if is_answerer and not architecture.startswith(_NOT_FOR_PLAIN_TEXT):
        return "question-answering"
    if architecture in _CAPTIONERS:
        if (config.get("encoder") or {}).get("model_type") == "donut-swin":
            raise BundleError(
                "a Donut model usually needs a prompt, which image-to-text does not give; if this one needs "
                f"none, set `task: image-to-text`, or else {_WAY_OUT}"
            )
        return "image-to-text"
    if _is_text_to_text(config, architecture):
        return "text2text-generation"
    if architecture.endswith(folder.CAUSAL_ENDINGS):
        return "text-generation"
    if architecture.endswith("Model"):  # A body without a head.
        return "embedding"
    if is_image_text_model(config, architecture):
        return "text-generation"
    raise _no_task(architecture)


def _no_task(architecture: str) -> BundleError:
    return BundleError(
        f"{architecture or 'this model'} has no task that the transformers runtime serves "
        f"({', '.join(_TASKS)}); set `task` in model.yaml, or {_WAY_OUT}"
    )


def _is_text_to_text(config: dict[str, Any], architecture: str) -> bool:
    if architecture == "T5WithLMHeadModel":  # The class's former name.
        return True
    if architecture not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values():
        return False
    # That list also has chat models that listen.
    is_encoder_decoder = config.get("is_encoder_decoder", "audio_config" not in config)
    return bool(is_encoder_decoder) and getattr(transformers, architecture).main_input_name == "input_ids"
