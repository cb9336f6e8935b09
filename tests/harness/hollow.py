"""Files of tensors that are a header and then a hole, which takes no room on disk."""

import json
import math
import struct

WIDTHS = {"BF16": 2, "F16": 2, "I32": 4}


def plain_tensors(model):
    return {name: ("BF16", tuple(tensor.shape)) for name, tensor in model.state_dict().items()}


def save_hollow(path, tensors):
    """`tensors` maps names to a type and a shape. Returns the size of the hole."""
    header = {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + WIDTHS[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return end


class _Header(bytes):
    def __len__(self):
        return self.claimed


def read_without_hole(path):
    """For Hub.publish: only the header of a file of tensors, though with the length of it all."""
    if path.suffix != ".safetensors":
        return path.read_bytes()
    with path.open("rb") as file:
        prefix = file.read(8)
        header = _Header(prefix + file.read(struct.unpack("<Q", prefix)[0]))
    header.claimed = path.stat().st_size
    return header
