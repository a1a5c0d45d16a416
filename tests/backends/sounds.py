"""Sound files, encoded on the spot."""

import io

import av
import numpy as np
import soundfile


def sweep(seconds, rate):
    """A rising tone, so that no part of it is like another."""
    time = np.arange(round(seconds * rate)) / rate
    return (np.sin(2 * np.pi * (200 + 40 * time) * time) / 2).astype(np.float32)


def written(samples, rate, kind="WAV", subtype=None, **options):
    """As libsndfile writes it."""
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=kind, **options)
    return buffer.getvalue()


class Pipe:
    """A file that its writer cannot go back in."""

    def __init__(self):
        self._buffer = io.BytesIO()
        self.write, self.getvalue = self._buffer.write, self._buffer.getvalue


def encoded(samples, rate, container, codec, *, layout="mono", target=None, video=False, **options):
    """As FFmpeg writes it to `target`, which is a file in memory unless a `Pipe` or a path is given."""
    target = target or io.BytesIO()
    with av.open(target, "w", format=container, options=options) as output:
        pictures = output.add_stream("mpeg4", rate=25, width=32, height=32) if video else None
        stream = output.add_stream(codec, rate=rate, layout=layout)
        if pictures:
            output.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            output.mux(pictures.encode(None))
        interleaved = np.repeat(samples, stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(interleaved, "flt", layout)
        frame.rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return target.getvalue() if hasattr(target, "getvalue") else target.read_bytes()
