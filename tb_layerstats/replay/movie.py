"""Writes pictures as a GIF or an MP4. The command line imports this, so it loads no framework."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tb_layerstats.arguments import number_above, wrong
from tb_layerstats.storage.output_file import checked_output

MOST_FRAMES, MOST_FPS, MOST_DPI = 500, 50, 400
SUFFIXES = (".gif", ".mp4")
_LAST_FRAME_SECONDS = 1.5
_COLORS = 255
"""One index of a GIF is left for the pixels that a frame takes from the one before."""
_EXACT_COLORS = 56
"""The commonest colours, those of the background and of fills, are kept as they are."""


def check_target(path: object) -> Path:
    """Raises for whatever can be known to fail before the work is done."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(wrong("path", path, 'a file name, such as "run.gif"'))
    target = checked_output(path, SUFFIXES)
    if target.suffix.lower() == ".mp4":
        _ffmpeg()
    return target


def check_rates(fps: float, dpi: float) -> None:
    for name, value, least, most in (("fps", fps, 0.01, MOST_FPS), ("dpi", dpi, 9, MOST_DPI)):
        if number_above(name, value, least) > most:
            raise ValueError(f"{name} can be at most {most}. Received: {name}={value!r}")


def write_mp4(pictures: Iterator[np.ndarray], path: Path, fps: float) -> None:
    # imageio-ffmpeg's own writer ignores ffmpeg's exit status, and so would miss a full disk.
    command = [_ffmpeg(), "-y", "-v", "error", "-f", "ppm_pipe", "-r", str(fps), "-i", "pipe:"]
    # The pixel format that every player knows needs sides of even length.
    command += ["-pix_fmt", "yuv420p", "-vf", "crop=trunc(iw/2)*2:trunc(ih/2)*2:0:0"]
    command += ["-crf", "18", "-movflags", "+faststart", f"file:{path}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            for picture in pictures:
                Image.fromarray(picture).save(process.stdin, "PPM")
        errors = process.communicate()[1].decode(errors="replace").strip()
    if process.returncode:
        raise OSError(f"ffmpeg failed: {errors[-300:]}")


def write_gif(
    pictures: Iterator[np.ndarray], samples: list[np.ndarray], count: int, path: Path, fps: float
) -> None:
    """All frames share one palette, fitted to `samples`, so that nothing flickers."""
    palette = _palette(samples)
    nearest = np.full(1 << 24, -1, np.int16)

    def indexed(picture: np.ndarray) -> Image.Image:
        # Pillow's own look-up is coarse enough to turn white into grey.
        codes = _codes(picture)
        new = np.unique(codes[nearest[codes] < 0])
        for part in np.array_split(new, len(new) // 4096 + 1):
            nearest[part] = np.square(_colors(part)[:, None] - palette).sum(axis=2).argmin(axis=1)
        image = Image.fromarray(nearest[codes].astype(np.uint8))
        image.putpalette(palette.astype(np.uint8).tobytes())
        return image

    images = map(indexed, pictures)
    each, last = (10 * round(100 * max(1 / fps, least)) for least in (0, _LAST_FRAME_SECONDS))
    duration = [each] * (count - 1) + [last] if count > 1 else last
    next(images).save(path, "GIF", save_all=True, append_images=images, duration=duration, loop=0)


def _ffmpeg() -> str:
    try:
        from imageio_ffmpeg import get_ffmpeg_exe

        return get_ffmpeg_exe()
    except (ImportError, RuntimeError):
        if found := shutil.which("ffmpeg"):
            return found
    raise ValueError(
        'An .mp4 needs ffmpeg. Run pip install "tb-layerstats[video]", put ffmpeg on the PATH, '
        "or write a .gif."
    )


def _palette(samples: Sequence[np.ndarray]) -> np.ndarray:
    codes, counts = np.unique([_codes(sample) for sample in samples], return_counts=True)
    exact = _colors(codes[np.argsort(-counts)[:_EXACT_COLORS]])
    # Each colour counts by the root of its frequency, or the background would fill the palette.
    pixels = np.repeat(_colors(codes), np.sqrt(counts).astype(int), axis=0).astype(np.uint8)
    reduced = Image.fromarray(pixels[None]).quantize(_COLORS - _EXACT_COLORS, kmeans=2)
    rest = np.reshape(reduced.getpalette() or [], (-1, 3))[: _COLORS - _EXACT_COLORS]
    return np.unique(np.vstack([exact, rest]), axis=0).astype(np.int32)


def _codes(picture: np.ndarray) -> np.ndarray:
    return picture @ np.array([1 << 16, 1 << 8, 1], np.int32)


def _colors(codes: np.ndarray) -> np.ndarray:
    return np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=-1)
