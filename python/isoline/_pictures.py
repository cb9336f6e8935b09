"""Turns pictures in memory into the URLs that the engine reads. It needs neither PIL nor NumPy."""

import base64
import os
import struct
import zlib
from pathlib import Path
from typing import Any

PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # By the number of channels.


def url_of(picture: Any, kind: str = "image") -> str:
    """A text is a URL already. Bytes and paths are those of a file."""
    if isinstance(picture, str):
        return picture
    if isinstance(picture, os.PathLike):
        picture = Path(picture).read_bytes()
    if not isinstance(picture, bytes):
        if kind != "image":
            raise ValueError("a video must be a URL, a Path or a file's bytes, and not its frames")
        picture = _png(*_pixels_of(picture))
    return f"data:{kind}/any;base64,{base64.b64encode(picture).decode()}"


def _pixels_of(image: Any) -> tuple[bytes, int, int, int]:
    if hasattr(image, "getbands"):
        image = image.convert(
            "RGBA" if "A" in image.mode or "transparency" in image.info else "RGB"
        )
        return image.tobytes(), image.height, image.width, len(image.mode)
    if not hasattr(image, "__array__"):
        raise ValueError(f"an image must be a PIL image or an array, not {type(image).__name__}")
    array = image.__array__()
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim == 3 and array.shape[2] not in PNG_COLOUR_TYPES:
        array = array.transpose(1, 2, 0)
    if array.dtype != "uint8" or array.ndim != 3 or array.shape[2] not in PNG_COLOUR_TYPES:
        raise ValueError(
            "an image must be an array of uint8 with 1, 3 or 4 channels, "
            f"not of {array.dtype} and shape {tuple(image.shape)}"
        )
    return array.tobytes(), *array.shape


def _png(pixels: bytes, height: int, width: int, channels: int) -> bytes:
    def chunk(name: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    row = width * channels
    rows = b"".join(b"\0" + pixels[y * row : (y + 1) * row] for y in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, PNG_COLOUR_TYPES[channels], 0, 0, 0)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows, 1)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)
