"""Videos as animated GIFs, the one kind of moving picture that the dashboard shows."""

import importlib.util
import io
from pathlib import Path
from typing import NamedTuple

MOST_PIXELS = 30_000_000  # Over all frames. The server keeps images in memory.
DEFAULT_FPS = 30
SHORTEST_FRAME_MS = 20  # Browsers slow down anything shorter.


class Animation(NamedTuple):
    """The content of a GIF file, and its size in pixels."""

    content: bytes
    width: int
    height: int


def as_animation(path: Path) -> Animation | None:
    """Return a video as a GIF, or None if it is too large or cannot be decoded here."""
    import PIL.Image

    if path.suffix.lower() == ".gif":
        try:
            with PIL.Image.open(path, formats=["GIF"]) as picture:
                return Animation(path.read_bytes(), *picture.size)
        except (PIL.UnidentifiedImageError, PIL.Image.DecompressionBombError):
            return None
    if path.suffix.lower() != ".mp4" or not importlib.util.find_spec("av"):
        return None
    return _from_mp4(path)


def _from_mp4(path: Path) -> Animation | None:
    import av

    frames = []
    try:
        # The format is named, since a run folder is untrusted and a playlist could lead to other files.
        with av.open(str(path), format="mp4") as container:
            stream = container.streams.video[0]
            fps = float(stream.average_rate or DEFAULT_FPS)
            for count, frame in enumerate(container.decode(stream), 1):
                if count * frame.width * frame.height > MOST_PIXELS:
                    return None
                frames.append(frame.to_image())
    except (av.FFmpegError, IndexError):
        return None
    if not frames:
        return None
    content = io.BytesIO()
    duration = max(SHORTEST_FRAME_MS, round(1000 / fps))
    frames[0].save(content, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return Animation(content.getvalue(), *frames[0].size)
