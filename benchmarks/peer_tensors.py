"""Random tensors in the formats of llama.cpp's kin."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

Kind = gguf.GGMLQuantizationType
RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType = Kind.Q4_0
    size: float | None = None  # The root mean square; by default, that of unit gain.

    def draw(self) -> Any:
        size = self.size or self.shape[-1] ** -0.5
        if self.kind == Kind.F32:
            noise = RANDOM.standard_normal(self.shape, np.float32)
            return noise * np.float32(size) if self.size is None else np.full_like(noise, size)
        if self.kind == Kind.BF16:
            noise = RANDOM.standard_normal(self.shape, np.float32) * np.float32(size)
            return (noise.view(np.uint32) >> 16).astype(np.uint16)
        length, width = gguf.GGML_QUANT_SIZES[self.kind]
        count = math.prod(self.shape) // length
        if self.kind == Kind.MXFP4:  # A block starts with an exponent, and its codes spread by 2.9.
            codes = RANDOM.integers(0, 256, (count, width), np.uint8)
            codes[:, 0] = 127 + round(math.log2(size / 2.9))
            return codes
        blocks = np.frombuffer(bytearray(RANDOM.bytes(count * width)), np.float16)
        blocks = blocks.reshape(count, width // 2)
        # Where a block's scale is, and the spread of what it multiplies.
        place, spread = (0, 4.6) if self.kind == Kind.Q4_0 else (-1, 1370)
        blocks[:, place] = size / spread
        blocks[::2, place] *= -1  # The codes' mean is not zero.
        return blocks.view(np.uint8)


def constant(size: int, value: float = 1) -> Tensor:
    return Tensor((size,), Kind.F32, value)
