"""Find which modalities a `SentenceTransformer` really takes, by trying each that it claims.

Its claim follows from its processor alone. That may have a part for sound where the weights have no tower for
it, or take a text beside a sound and throw it away.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from backends.errors import BundleError, is_out_of_memory
from backends.execution.failures import explain
from backends.language.embedding.inputs import MODALITIES
from backends.language.embedding.media_encoder import Features, MediaEncoder


@dataclass
class Findings:
    """What the trials showed."""

    accepted: list[frozenset[str]] = field(default_factory=list)
    """Each set of modalities that one input may have."""
    has_picture_tokens: bool = False
    warnings: list[str] = field(default_factory=list)


def find(model: Any, encoder: MediaEncoder, dropped_modules: Sequence[str]) -> Findings:
    findings = Findings()
    with _refusing_calls(model, dropped_modules):
        for claim in _claims(model):
            try:
                features = None if claim == ("text",) else _try(claim, encoder)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                findings.warnings.append(f"{' with '.join(claim)} cannot be embedded: {explain(error)}")
                continue
            if features and "text" in claim and not features.tokens:
                continue
            findings.accepted.append(frozenset(claim))
            if features and claim == ("image",):
                findings.has_picture_tokens = bool(features.tokens)
    if not findings.accepted:
        raise BundleError("; ".join(findings.warnings) or "the model takes no text, pictures, audio or video")
    alone = [modality for modality in MODALITIES if frozenset([modality]) in findings.accepted]
    if "message" in model.modalities:  # Its chat template joins any of them.
        for count in range(2, len(alone) + 1):
            findings.accepted += map(frozenset, itertools.combinations(alone, count))
    if "video" in alone and encoder.asks_for_sound_track:
        findings.warnings.append(
            'the folder sets load_audio_from_video, which is not applied; send a file as both "video" and '
            '"audio" to have its sound track heard'
        )
    return findings


def _claims(model: Any) -> list[tuple[str, ...]]:
    alone: list[tuple[str, ...]] = [(modality,) for modality in MODALITIES if modality in model.modalities]
    return alone + [claim for claim in model.modalities if isinstance(claim, tuple)]


def _try(claim: tuple[str, ...], encoder: MediaEncoder) -> Features:
    features = encoder.features({modality: encoder.sample(modality) for modality in claim})
    if "text" not in claim or features.tokens:
        encoder.embed(features)
    return features


@contextmanager
def _refusing_calls(model: Any, names: Sequence[str]) -> Iterator[None]:
    """Have these modules fail already, as they will once `options.drop_modules` has removed them."""

    def refuse(*_: Any) -> NoReturn:
        raise BundleError("it needs a module that options.drop_modules removes")

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name in names:
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield
