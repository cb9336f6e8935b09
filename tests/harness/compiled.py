"""Compiles models, and reads and rewrites their files by docs/compiled-models.md alone."""

import contextlib
import json
import struct

import numpy as np
import torch
import xxhash

from harness.program import run

MANIFEST, INDEX, WEIGHTS = "isoline.json", "weights.json", "weights-0.bin"
BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "uint8": 8, "e4m3": 8, "uint4": 4, "e2m1": 4}
FLOATS = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
FLOATS["e4m3"] = torch.float8_e4m3fn
PIECE = 2 << 20


def compile_model(model, folder, *flags, env=None):
    result = run("compile", model, "-o", folder, *flags, env=env)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    return folder


def compile_refusal(model, folder, *flags):
    result = run("compile", model, "-o", folder, *flags)
    assert result.returncode == 1, result.stderr
    return result.stderr


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def checksum(data):
    hashes = [xxhash.xxh3_64_intdigest(data[i : i + PIECE]) for i in range(0, len(data), PIECE)]
    return xxhash.xxh3_64_hexdigest(struct.pack(f"<{len(hashes)}Q", *hashes))


@contextlib.contextmanager
def resealing(folder):
    """Yields the manifest. Afterwards its checksums are those of the files as they then are."""
    manifest = json.loads((folder / MANIFEST).read_text())
    yield manifest
    for record in manifest["files"]:
        if (path := folder / record["name"]).exists():
            record |= {"bytes": path.stat().st_size, "checksum": checksum(path.read_bytes())}
    del manifest["checksum"]
    text = json.dumps(manifest)[:-1] + ', "checksum": "'
    (folder / MANIFEST).write_text(text + checksum(text.encode()) + '"\n}\n')


def _offsets(indices, digits):
    total = np.zeros_like(indices)
    for digit in digits:
        indices, rest = np.divmod(indices, digit["radix"] or 2**62)
        total += rest * digit["stride"]
    return total


def _fields(form, groups=None):
    """The indices of each field's elements in a row, and their bits."""
    columns = np.arange(form["columns"])
    if "code" not in form:
        return {"values": (columns, BITS[form["type"]])}
    groups = columns // form["group"] if groups is None else groups
    within = np.array([np.sum(groups[:k] == groups[k]) for k in columns])
    each_group = np.arange(-(-form["columns"] // form["group"]))
    each_scale = np.unique(each_group // form.get("groups_per_scale", 1))
    fields = {
        "values": (groups * form["group_places"] + within, BITS[form["code"]]),
        "scales": (each_scale, 32 if form["wide_scales"] else BITS[form["scale_type"]]),
        "sub_scales": (each_group, 8),
        "zeros": (each_group, 8),
        "factors": (np.arange(1), 32),
    }
    return {name: field for name, field in fields.items() if name in form}


def _addresses(form, rows, name, indices, bits):
    """Of each bit: [row, element, bit]."""
    panel, row = np.divmod(np.arange(rows), form["panel_rows"])
    field = form[name]
    starts = 8 * panel * form["panel_bytes"] + field["first"] + _offsets(row, field["by_row"])
    return (starts[:, None] + _offsets(indices, field["by_index"]))[..., None] + np.arange(bits)


# Row i and column j, as docs/compiled-models.md gives them.
ROTATION = torch.tensor(
    [
        [(-1) ** ((i & j).bit_count() + (j % 8 & j // 8).bit_count()) / 8 for j in range(64)]
        for i in range(64)
    ]
)


def _numbers(bits, kind):
    data = torch.from_numpy(np.packbits(bits, axis=-1, bitorder="little"))
    if kind in FLOATS:
        return data.view(FLOATS[kind])[..., 0].float()
    return data[..., 0].float() - 2 ** (BITS[kind] - 1)


class Weights:
    """A compiled model of one file of weights."""

    def __init__(self, folder):
        self.folder = folder
        self.index = json.loads((folder / INDEX).read_text())
        self.data = (folder / WEIGHTS).read_bytes()
        self._bits = np.unpackbits(np.frombuffer(self.data, "u1"), bitorder="little")

    def _groups(self, entry):
        if "groups" not in entry:
            return None
        count = self.index["forms"][entry["form"]]["columns"]
        return np.frombuffer(self.data, "<u4", count, entry["groups"][1]).astype(int)

    def bits_of(self, entry):
        form = self.index["forms"][entry["form"]]
        return {
            name: self._bits[8 * entry["at"][1] + _addresses(form, entry["rows"], name, *field)]
            for name, field in _fields(form, self._groups(entry)).items()
        }

    def quantized(self):
        """The values of the matrices that --quantization made, by name."""
        return {
            entry["name"]: self._values_of(entry, form)
            for entry in self.index["weights"]
            if "code" in (form := self.index["forms"][entry["form"]])
        }

    def _values_of(self, entry, form):
        stored, columns = self.bits_of(entry), form["columns"]
        scale_type = "float32" if form["wide_scales"] else form["scale_type"]
        scales = _numbers(stored["scales"], scale_type) / form["scale_gain"]
        if "factors" in stored:
            scales *= _numbers(stored["factors"], "float32")
        values = _numbers(stored["values"], form["code"])
        groups = torch.arange(columns) // form["group"]
        values *= scales[:, groups // form.get("groups_per_scale", 1)]
        if "sub_scales" in stored:
            values *= _numbers(stored["sub_scales"], "uint8")[:, groups]
        if form.get("rotated"):
            runs = values[:, : columns // 64 * 64].unflatten(1, (-1, 64))
            runs.copy_(runs @ ROTATION)
        if address := entry.get("column_factors"):
            values *= torch.tensor(np.frombuffer(self.data, "<f4", columns, address[1]))
        return values

    def lay_out_otherwise(self):
        """As a release with other kernels might: in panels of 5 rows, interleaved by element."""
        forms = []
        for old in self.index["forms"]:
            form, end = old | {"panel_rows": 5}, 0
            if "code" in form:
                form["group_places"] = form["group"] + 3
            for name, (indices, bits) in reversed(_fields(form).items()):
                step = max(bits, 8)
                by_row, by_index = ([{"radix": 0, "stride": n * step}] for n in (1, 5))
                form[name] = {"first": end, "by_row": by_row, "by_index": by_index}
                end += 5 * step * (int(indices.max()) + 1 + form.get("group", 0))
            forms.append(form | {"panel_bytes": end // 8})

        data = bytearray(self.data)  # The tables by column stay where they are.
        for entry in self.index["weights"]:
            form, stored = forms[entry["form"]], self.bits_of(entry)
            bits = np.zeros(-(-entry["rows"] // 5) * form["panel_bytes"] * 8, "u1")
            for name, field in _fields(form, self._groups(entry)).items():
                bits[_addresses(form, entry["rows"], name, *field)] = stored[name]
            data += bytes(-len(data) % 64)
            entry["at"] = [0, len(data)]
            data += np.packbits(bits, bitorder="little").tobytes()
        with resealing(self.folder):
            (self.folder / WEIGHTS).write_bytes(data)
            (self.folder / INDEX).write_text(json.dumps(self.index | {"forms": forms}))
