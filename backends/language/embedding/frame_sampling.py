"""Choose a video's frames as a model's own processor would, before any of them is decoded."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from transformers.video_utils import VideoMetadata

from backends.errors import InputError
from backends.media.video import Track, Video


class FrameSampler:
    """The frame sampling of one sentence-transformers input module. It does not change once made."""

    def __init__(self, module: Any, arguments: Mapping[str, Any]) -> None:
        processor = module.processor
        self._processor = getattr(processor, "video_processor", processor)
        defaults = getattr(getattr(processor, "valid_processor_kwargs", None), "_defaults", {})
        names = self._processor.valid_kwargs.__annotations__
        self._arguments = {
            **{name: getattr(self._processor, name, None) for name in names},
            **getattr(processor, "videos_kwargs", {}),
            **defaults.get("videos_kwargs", {}),
            **arguments,
        }
        self._samples = self._arguments.pop("do_sample_frames", False)
        self._arguments.pop("video_metadata", None)
        config = getattr(module.config, "vision_config", None) or module.config
        # Not getattr: V-JEPA 2 has an alias of this name, and takes any number of frames.
        self._fixed_count = vars(config).get("num_frames")

    @property
    def takes_every_frame(self) -> bool:
        return not (self._samples or self._fixed_count)

    def indices(self, track: Track) -> Sequence[int]:
        every_frame = range(track.total_num_frames)
        if not self._samples:
            # A model such as VideoMAE needs exactly so many, and leaves the choice to its caller.
            return evenly(every_frame, self._fixed_count) if self._fixed_count else every_frame
        try:
            chosen = self._processor.sample_frames(
                metadata=VideoMetadata(**dataclasses.asdict(track)), **self._arguments
            )
        except ValueError as error:
            raise InputError(f"the model cannot choose frames of this video: {error}") from None
        return [min(int(index), every_frame[-1]) for index in chosen] or [0]


def evenly(indices: Sequence[int], count: int) -> list[int]:
    """So many of the indices, evenly spaced from the first to the last."""
    return [indices[position] for position in np.linspace(0, len(indices) - 1, count, dtype=int)]


def thinned(video: Video, count: int) -> Video:
    rows = evenly(range(len(video.indices)), count)
    return Video(video.frames[rows], [video.indices[row] for row in rows], video.track)


def with_metadata(video: Video) -> dict[str, Any]:
    """A video as sentence-transformers takes it, from which a processor can tell each frame's time."""
    metadata = {**dataclasses.asdict(video.track), "frames_indices": [*video.indices]}
    # A processor guesses which axis has the channels, and in doubt takes them to come first.
    return {"array": video.frames.transpose(0, 3, 1, 2), "video_metadata": metadata}
