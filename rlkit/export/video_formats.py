"""Frames to the bytes of an MP4 or a GIF file."""

import io
import math
from fractions import Fraction
from typing import Any

import numpy as np

from rlkit.checks import import_extra


class Mp4:
    """Encodes frames as H.264 in yuv420p, which browsers and slide programs play."""

    def __init__(self, fps: float) -> None:
        self._av, self._data = import_extra("av"), io.BytesIO()
        self._container = self._av.open(self._data, "w", format="mp4")
        rate = Fraction(fps).limit_denominator(1000)
        self._stream = self._container.add_stream("libx264", rate, options={"preset": "veryfast"})
        self._stream.pix_fmt = "yuv420p"
        self._begun = False

    def add(self, frame: np.ndarray) -> None:
        height, width, _ = frame.shape
        even = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")  # as yuv420p needs
        if not self._begun:
            self._stream.height, self._stream.width, _ = even.shape
            self._begun = True
        picture = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(even), "rgb24")
        self._container.mux(self._stream.encode(picture))

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._data.getvalue()


class Gif:
    """Encodes frames as a GIF. Viewers slow down one of over 50 a second, so some are skipped."""

    def __init__(self, fps: float) -> None:
        self._image = import_extra("PIL.Image")
        self._stride, self._fps = math.ceil(fps / 50), fps
        self._seen = 0
        self._frames: list[Any] = []

    def add(self, frame: np.ndarray) -> None:
        if self._seen % self._stride == 0:
            picture = self._image.fromarray(frame)
            self._frames.append(picture.quantize(method=self._image.Quantize.MAXCOVERAGE))
        self._seen += 1

    def finish(self) -> bytes:
        # A GIF counts in hundredths of a second. Rounding each frame's end keeps the total true.
        ends = np.rint(np.arange(len(self._frames) + 1) * 100 * self._stride / self._fps)
        durations = (10 * np.diff(ends)).astype(int).tolist()
        data, (first, *others) = io.BytesIO(), self._frames
        duration = durations if others else durations[0]
        first.save(data, "GIF", save_all=True, append_images=others, duration=duration, loop=0)
        return data.getvalue()


ENCODERS: dict[str, type[Mp4] | type[Gif]] = {".mp4": Mp4, ".gif": Gif}
