"""Open HEIC pictures, which may give their colour space as ITU-T H.273 codes instead of an ICC profile."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

    Floats = NDArray[np.floating]

_HEVC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_MAX_BRANDS_BOX = 256
# The x and y of red, green and blue. All of these have the white of sRGB.
_SRGB = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_PRIMARIES = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_WHITE = (0.3127, 0.3290)
_PQ, _HLG = 16, 18
_PQ_WHITE_NITS, _HLG_WHITE_SIGNAL = 203, 0.75  # Where ITU-R BT.2408 puts white paper.


def is_heic(content: bytes) -> bool:
    """Whether the file's first box names an HEVC brand. AVIF, which Pillow reads, shares the container."""
    if content[4:8] != b"ftyp":
        return False
    end = min(int.from_bytes(content[:4]), _MAX_BRANDS_BOX)
    return any(content[start : start + 4] in _HEVC_BRANDS for start in range(8, end, 4))


def open_heic(content: bytes) -> Image:
    """The primary picture, which loads upright and with eight bits."""
    import pillow_heif

    return pillow_heif.HeifImageFile(io.BytesIO(content))  # type: ignore[no-untyped-call]


def from_colour_codes(picture: Image) -> Callable[[Image], Image] | None:
    """The conversion to sRGB, if the codes name wide colours or HDR. What is out of range is clipped."""
    import numpy as np
    import PIL.Image

    codes = picture.info.get("nclx_profile") or {}
    primaries, transfer = codes.get("color_primaries"), codes.get("transfer_characteristics")
    if primaries not in _PRIMARIES and transfer not in (_PQ, _HLG):
        return None
    light = _to_linear(np.arange(256) / 255, transfer).astype(np.float32)
    source_primaries = _PRIMARIES.get(primaries or 0, _SRGB)
    matrix = np.linalg.solve(_to_xyz(_SRGB), _to_xyz(source_primaries)).astype(np.float32)

    def convert(tile: Image) -> Image:
        linear = (light[np.asarray(tile.convert("RGB"))] @ matrix.T).clip(0, 1)
        signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
        return PIL.Image.fromarray((255 * signal).round().astype(np.uint8))

    return convert


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Floats:
    """The matrix from linear RGB to CIE XYZ."""
    import numpy as np

    *colours, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*primaries, _WHITE))
    columns = np.stack(colours, axis=1)
    matrix: Floats = columns * np.linalg.solve(columns, white)
    return matrix


def _to_linear(signal: Floats, transfer: int | None) -> Floats:
    """Undo the transfer function (PQ, HLG or else sRGB's). The result is linear light, with white at 1."""
    import numpy as np

    light: Floats
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        light = nits / _PQ_WHITE_NITS
    elif transfer == _HLG:
        light = _hlg_inverse_oetf(signal) / _hlg_inverse_oetf(np.array(_HLG_WHITE_SIGNAL))
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light


def _hlg_inverse_oetf(signal: Floats) -> Floats:
    import numpy as np

    return np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )
