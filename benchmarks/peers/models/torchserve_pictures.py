"""TorchServe's own handler for a TorchScript file, with ResNet-50's preprocessing."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from ts.torch_handler.base_handler import BaseHandler

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def pixels(jpeg: bytes) -> np.ndarray:
    picture = Image.open(io.BytesIO(jpeg)).convert("RGB")
    width, height = (int(side * 256 / min(picture.size)) for side in picture.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    picture = picture.resize((width, height), Image.Resampling.BICUBIC).crop(
        (left, top, left + 224, top + 224)
    )
    return (np.asarray(picture, np.float32) / 255 - MEAN) / STD


class Pictures(BaseHandler):
    def preprocess(self, data: list[Any]) -> torch.Tensor:
        return torch.from_numpy(np.stack([pixels(each["body"]) for each in data])).permute(0, 3, 1, 2)

    def postprocess(self, data: torch.Tensor) -> list[Any]:
        best = data.softmax(dim=1).topk(5)
        return [
            {"classes": classes, "scores": scores}
            for classes, scores in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]
