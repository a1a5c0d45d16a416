"""Captions and text recognition, by models that take a picture and no prompt."""

from typing import Any

import PIL.Image
import torch
import transformers

from backends.huggingface import models
from backends.language.parameters import checked_parameters
from backends.media import pictures
from backends.plugins.context import Context
from backends.runtimes.transformers.seq2seq import GenerationParameters, Seq2SeqItem, Seq2SeqRunner

_PIXELS_PER_TOKEN = 16 * 16  # The usual patch.


class ImageToText(Seq2SeqRunner):
    """Writes a text for each picture, such as a caption. One worker owns it."""

    task = "image-to-text"
    parameters = GenerationParameters.__struct_fields__

    def __init__(self, context: Context) -> None:
        # The decoder reads the encoder's hidden states, so TrOCR is published without the pooler.
        model, _ = models.load("AutoModelForImageTextToText", context, may_lack=("encoder.pooler.",))
        super().__init__(model, models.load_tokenizer(context), context)
        self._processor = transformers.AutoImageProcessor.from_pretrained(
            context.path, trust_remote_code=context.options["trust_remote_code"]
        )
        if model.config.model_type == "blip":  # Its `generate` leaves the work to its decoder's.
            self._config = model.text_decoder.generation_config
            self._end_tokens = model.config.text_config.sep_token_id
        self.facts = {"modalities": ["image"]}

    def sample(self) -> PIL.Image.Image:
        return PIL.Image.new("RGB", (64, 64))

    def prepare(self, item: Any, context: Context) -> Seq2SeqItem:
        given = checked_parameters(context.parameters, GenerationParameters)
        settings = self._settings(given, {})
        picture = pictures.reduced(context.image(item))
        pixels = self._processor(picture, return_tensors="pt")["pixel_values"]
        tokens = max(1, pixels.shape[-2:].numel() // _PIXELS_PER_TOKEN)
        return Seq2SeqItem(
            inputs=pixels, tokens=tokens, bucket=pixels.shape, settings=settings, seed=given.seed
        )

    def _batch(self, inputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.cat(inputs).to(self.model.dtype)}
