"""Writes GGUF files for llama.cpp's kin."""

import json
import subprocess
from pathlib import Path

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


def write_gguf(shape_folder: Path, path: Path) -> None:
    """Random BF16 weights, in the shape of a Qwen3 config."""
    config = json.loads((shape_folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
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

    random = np.random.default_rng(0)
    for name, shape in _tensor_shapes(config).items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        values = random.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)
        halves = (values.view(np.uint32) >> 16).astype(np.uint16)
        writer.add_tensor(f"{name}.weight", halves, raw_dtype=gguf.GGMLQuantizationType.BF16)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(peer: Path, source: Path, kind: str) -> Path:
    """Runs the llama-quantize in the folder `peer`, and returns the file that it wrote."""
    target = source.with_stem(kind)
    command = [peer / "llama-quantize", source, target, kind]
    subprocess.run(command, cwd=source.parent, check=True, capture_output=True)
    return target
