"""Samples into WAV files, and frames into MP4 files."""

import importlib.util
import io
import math
import wave
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trackhub.capture.limits import MAX_AUDIO_SAMPLES, MAX_VIDEO_PIXELS, shortened
from trackhub.capture.media.images import Channels, Pixels, ValueRange, Warn, copy_elements, copy_images, to_bytes
from trackhub.capture.media.jobs import Stamp
from trackhub.capture.media.writer import Encoded, MediaJob
from trackhub.capture.recorder import RECORD_BYTES
from trackhub.journal.records import Audio, Video
from trackhub.support.notices import WarnOnce

MAX_AUDIO_CHANNELS = 8
FULL_SCALE = 2**15 - 1
VIDEO_QUALITY = "18"  # H.264's rate factor at which the loss is hard to see.


def audio_job(stamp: Stamp, samples: Any, sample_rate: int, warn: WarnOnce) -> MediaJob:
    """Copy samples: one channel, or several along the shorter of two dimensions."""
    if isinstance(samples, list | tuple):
        has_rows = bool(samples) and (isinstance(samples[0], list | tuple) or getattr(samples[0], "ndim", 0) > 0)
        _check_samples(sum(map(len, samples)) if has_rows else len(samples))
        samples = np.asarray(samples)
    if not hasattr(samples, "shape"):
        raise TypeError(f"a {type(samples).__name__} is not a tensor, an array, a list or a path")
    shape = [size for size in samples.shape if size != 1] or [1]
    _check_samples(math.prod(shape))
    if len(shape) > 2 or (len(shape) == 2 and min(shape) > MAX_AUDIO_CHANNELS):
        raise ValueError(f"its shape is {tuple(samples.shape)}, and a sound has 1 to {MAX_AUDIO_CHANNELS} channels")
    read, size = copy_elements(samples)

    def encode(hurry: bool) -> Encoded:
        frames = read().reshape(shape[0], -1)
        frames = frames.T if frames.shape[0] < frames.shape[1] else frames
        record = stamp.record(Audio, "audio.wav", sample_rate)
        return Encoded(record, _as_wav(_as_pcm(frames, _warner(warn, "audio", stamp.key)), sample_rate))

    return MediaJob(stamp.key, RECORD_BYTES + size, encode)


def video_job(
    stamp: Stamp, frames: Any, fps: float, channels: Channels, value_range: ValueRange | None, warn: WarnOnce
) -> MediaJob:
    """Copy frames: a list of images, or a tensor or array with time first."""
    if importlib.util.find_spec("av") is None:
        raise ImportError("encoding frames needs PyAV: pip install av, or log the path of a video file")
    shape = tuple(getattr(frames, "shape", ()))
    if len(shape) == 3:
        frames, channels = frames[..., None], "last"
    elif len(shape) != 4 and not isinstance(frames, list | tuple):
        raise ValueError(f"its shape is {shape}, and a video is TxHxW, TxCxHxW, TxHxWxC, a list of images or a path")
    copies = copy_images(frames, channels, MAX_VIDEO_PIXELS)
    if len({(copy.height, copy.width) for copy in copies}) > 1:
        raise ValueError("its frames differ in size")

    def encode(hurry: bool) -> Encoded:
        record = stamp.record(Video, "video.mp4", float(fps))
        return Encoded(record, _as_mp4(copies, fps, value_range, _warner(warn, "video", stamp.key), hurry=hurry))

    return MediaJob(stamp.key, RECORD_BYTES + sum(copy.size for copy in copies), encode)


def _warner(warn: WarnOnce, kind: str, key: str) -> Warn:
    return lambda trouble: warn(f"the {kind} {shortened(key)} {trouble}", (kind, "values", key))


def _check_samples(count: int) -> None:
    if not 0 < count <= MAX_AUDIO_SAMPLES:
        raise ValueError(f"it has {count:,} samples, and the limit is 1 to {MAX_AUDIO_SAMPLES:,}")


def _as_pcm(frames: NDArray[Any], warn: Warn) -> NDArray[np.int16]:
    """Floats span -1 to 1, and integers their type's range. 64-bit ones, as from a list, are taken for 16-bit."""
    if frames.dtype == np.int16:
        return frames
    levels = frames.astype(np.float32)
    if frames.dtype.kind in "iu":
        middle = 2 ** (15 if frames.itemsize == 8 else 8 * frames.itemsize - 1)
        levels = (levels - middle if frames.dtype.kind == "u" else levels) / middle
    if not np.isfinite(levels).all():
        warn("has masked, NaN or infinite samples, which are stored as silence")
        levels = np.nan_to_num(levels, nan=0, posinf=0, neginf=0)
    peak = float(np.abs(levels).max())
    if peak > 1:
        warn(f"reaches {peak:.3g} times the full scale, so it is turned down to fit")
        levels /= peak
    return np.asarray((levels * FULL_SCALE).round(), np.int16)


def _as_wav(frames: NDArray[np.int16], sample_rate: int) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(frames.shape[1])
        writer.setsampwidth(frames.itemsize)
        writer.setframerate(sample_rate)
        writer.writeframes(frames.tobytes())
    return file.getvalue()


def _as_mp4(copies: list[Pixels], fps: float, value_range: ValueRange | None, warn: Warn, *, hurry: bool) -> bytes:
    import av

    frames = to_bytes([copy.read() for copy in copies], value_range, warn)
    file = io.BytesIO()
    options = {"crf": VIDEO_QUALITY, "preset": "ultrafast" if hurry else "veryfast"}
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1001), options)
        stream.height, stream.width, _ = _playable(frames[0]).shape
        stream.pix_fmt = "yuv420p"
        stream.codec_context.thread_count = 1  # The other cores are training's.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(_playable(frame), format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _playable(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the frame in RGB, with its last row or column doubled where needed: browsers play only even sizes."""
    rgb = frame.repeat(3, axis=2) if frame.shape[2] == 1 else frame[:, :, :3]
    return np.ascontiguousarray(np.pad(rgb, [(0, len(rgb) % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge"))
