"""Writes and reads GGUF files for llama.cpp's kin."""

import json
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The least that loads: three special tokens, the bytes, and filler."""
    kind = gguf.TokenType
    entries = [("<unk>", kind.UNKNOWN), ("<s>", kind.CONTROL), ("</s>", kind.CONTROL)]
    entries += [(f"<0x{byte:02X}>", kind.BYTE) for byte in range(256)]
    entries += [(f"t{index}", kind.NORMAL) for index in range(len(entries), size)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([entry_kind for _, entry_kind in entries])
    writer.add_token_scores([0.0] * size)


def _tensor_shapes(config: dict[str, int]) -> dict[str, tuple[int, ...]]:
    hidden, mlp, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate": (mlp, hidden),
        "ffn_up": (mlp, hidden),
        "ffn_down": (hidden, mlp),
    }
    shapes = {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["output"] = shapes["token_embd"]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def add_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, config["vocab_size"])


def _write(config: dict[str, Any], tensors: Iterable[tuple[str, Any]], path: Path) -> None:
    """Takes float32 arrays, and cuts the matrices to BF16."""
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    add_metadata(writer, config)
    for name, values in tensors:
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            halves = (values.view(np.uint32) >> 16).astype(np.uint16)
            writer.add_tensor(name, halves, raw_dtype=gguf.GGMLQuantizationType.BF16)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(shape_folder: Path, path: Path) -> None:
    """Random weights, in the shape of a Qwen3 config."""
    config = json.loads((shape_folder / "config.json").read_text())
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        return random.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)

    shapes = _tensor_shapes(config)
    _write(config, ((f"{name}.weight", draw(shape)) for name, shape in shapes.items()), path)


def write_q4_k_m(shape_folder: Path, path: Path) -> None:
    """Random blocks in that mix of types, which takes seconds where quantizing takes minutes."""
    config = json.loads((shape_folder / "config.json").read_text())
    random = np.random.default_rng(0)
    kinds = gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, "qwen3", use_temp_file=True)
    add_metadata(writer, config)
    for name, shape in _tensor_shapes(config).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        is_finer = name == "output" or re.search(r"[02468]\.(attn_v|ffn_down)", name)
        kind, scales = (kinds.Q6_K, slice(-1, None)) if is_finer else (kinds.Q4_K, slice(2))
        length, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(256, size=(shape[0] * shape[1] // length, size), dtype=np.uint8)
        blocks.view(np.float16)[:, scales] = 1e-5 if is_finer else [7e-5, 7.5 * 7e-5]
        writer.add_tensor(f"{name}.weight", blocks.reshape(shape[0], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _matrices(model: Any) -> dict[str, Any]:
    """A transformers model's matrices, by their names in GGUF."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    return {
        names.get_name(name, try_suffixes=[".weight"]): parameter.detach().numpy()
        for name, parameter in model.named_parameters()
        if parameter.dim() == 2
    }


def write_model(model: Any, path: Path) -> None:
    """The matrices alone, which is enough to quantize but not to run."""
    config = model.config.to_dict()
    _write(config | config["rope_parameters"], _matrices(model).items(), path)


def read_gguf(path: Path, model: Any) -> None:
    """Puts a file's dequantized matrices into the model that they came from."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, matrix in _matrices(model).items():
        matrix[:] = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)


def quantize_gguf(peer: Path, source: Path, kind: str) -> Path:
    """Runs the llama-quantize in the folder `peer`, and returns the file that it wrote."""
    target = source.with_stem(kind)
    command: list[Path | str] = [peer / "llama-quantize", source, target, kind]
    subprocess.run(command, cwd=source.parent, check=True, capture_output=True)
    return target
