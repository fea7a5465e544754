"""Streams frames to ffmpeg."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from torchbeast.envs.spaces import Array
from torchbeast.errors import SaveError, UsageError

# A palette for each frame, since one for all would have to wait for the last.
_OWN_PALETTES = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
# By suffix: the codec, its pixel format, and its options.
FORMATS = {
    ".mp4": ("libx264", "yuv420p", ["-crf", "20", "-preset", "veryfast"]),
    ".webm": ("libvpx-vp9", "yuv420p", ["-crf", "30", "-b:v", "0", "-deadline", "realtime"]),
    # No frame may refer to the one before, whose palette is another.
    ".gif": ("gif", "pal8", ["-vf", _OWN_PALETTES, "-gifflags", "0"]),
}
_SMALLEST_SIDE = 320
_CLOSE_SECONDS = 120


class VideoFile:
    """All frames take the size of the first. A small one is enlarged, in whole pixels."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writer: Generator[None, Any, None] | None = None

    def add(self, frame: Any, frames_per_second: float) -> None:
        """`frame` is [H, W], or [H, W, 3 or 4]: 0 to 255, or floats from 0 to 1."""
        pixels = _as_rgb(np.asarray(frame))
        if self._writer is None:
            self._writer = self._start(pixels.shape[:2], frames_per_second)
        rows, columns = (
            np.arange(new) * old // new for new, old in zip(self._size, pixels.shape, strict=False)
        )
        try:
            self._writer.send(pixels.take(rows, 0).take(columns, 1))
        except OSError:
            raise SaveError(f"Cannot write {self._path}. ffmpeg's reason is above.") from None

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _start(self, size: tuple[int, ...], rate: float) -> Generator[None, Any, None]:
        import imageio_ffmpeg  # An extra.

        scale = math.ceil(_SMALLEST_SIDE / max(size))
        # Players need even sides.
        self._size = height, width = [side * scale + side * scale % 2 for side in size]
        codec, pixel_format, options = FORMATS[self._path.suffix.lower()]
        writer = imageio_ffmpeg.write_frames(
            self._path,
            (width, height),
            pix_fmt_out=pixel_format,
            fps=float(rate),
            quality=None,
            codec=codec,
            macro_block_size=1,
            ffmpeg_log_level="error",
            ffmpeg_timeout=_CLOSE_SECONDS,
            output_params=list(options),
        )
        writer.send(None)
        return writer


def _as_rgb(frame: Array) -> Array:
    """Returns uint8 [H, W, 3]."""
    pixels = frame[..., None] if frame.ndim == 2 else frame
    is_image = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size
    if not is_image or pixels.dtype.kind not in "buif":
        raise UsageError(
            f"The env's render() gave {frame.dtype} {list(frame.shape)}, which is no image. "
            "Make it return uint8 [height, width, 3]."
        )
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255.0
    rgb = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))
    return rgb if rgb.dtype == np.uint8 else rgb.clip(0, 255).round().astype(np.uint8)
