"""Times the first token after one image, beside transformers on the same shape and random weights.

Both sides start from the bytes of a PNG. They take turns, since only one fits in memory at a time.
"""

import argparse
import base64
import gc
import io
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.initialization import no_init_weights

from serving import serve

SHAPE = Path(__file__).parent / "shapes/qwen3-vl-4b"
QUESTION = "What is this?"
SPECIAL = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = "<|vision_start|><|image_pad|><|vision_end|>{{ messages[0].content[1].text }}"
RANDOM = np.random.default_rng(0)


def write_model(shape: Path, folder: Path) -> None:
    """A config, and a tokenizer of the bytes and the tokens for pictures."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: index for index, byte in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((shape / "config.json").read_text())
    config |= {key: tokenizer.token_to_id(token) for key, token in SPECIAL.items()}
    (folder / "config.json").write_text(json.dumps(config))


def new_png(side: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(RANDOM.integers(0, 256, (side, side, 3), np.uint8)).save(file, "PNG")
    return file.getvalue()


def time_isoline(folder: Path, side: int) -> tuple[float, int]:
    """The seconds, and the peak memory."""
    flags = ["--load-format", "dummy", "--max-model-len", "4096", "--chat-template", TEMPLATE]
    url = "data:image/png;base64," + base64.b64encode(new_png(side)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    with serve(folder, *flags) as server:
        start = time.perf_counter()
        response = server.post(body, "/v1/chat/completions")
        if response.status != 200:
            raise RuntimeError(response.read())
        return time.perf_counter() - start, server.peak_memory()


def random_model(folder: Path, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with no_init_weights():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.tie_weights()
    noise = torch.randn(1 << 22).to(dtype) / 50
    for parameter in model.parameters():
        for part in parameter.detach().view(-1).split(len(noise)):
            part.copy_(noise[: len(part)])
    return model.eval()


def time_transformers(folder: Path, side: int, dtype: str, patience: float) -> float | None:
    """None if it has not finished within that many seconds."""
    model, png = random_model(folder, getattr(torch, dtype)), new_png(side)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=16, size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    )

    def give_up_if_late(*_: object) -> None:
        if time.perf_counter() - start > patience:
            raise TimeoutError

    for module in model.modules():
        module.register_forward_pre_hook(give_up_if_late)
    start = time.perf_counter()
    inputs = processor(images=Image.open(io.BytesIO(png)), return_tensors="pt")
    pads = "<|image_pad|>" * (len(inputs["pixel_values"]) // 4)
    ids = torch.tensor([tokenizer.encode(f"<|vision_start|>{pads}<|vision_end|>{QUESTION}").ids])
    kinds = (ids == model.config.image_token_id).int()
    try:
        with torch.inference_mode():
            model(ids, mm_token_type_ids=kinds, logits_to_keep=1, **inputs)
    except TimeoutError:
        return None
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    parser.add_argument("--side", type=int, default=1024, help="of the image, in pixels")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], help="for transformers")
    parser.add_argument("--patience", type=float, default=3, help="in multiples of isoline's time")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    ratios: dict[str, list[float]] = {dtype: [] for dtype in arguments.dtypes}
    with tempfile.TemporaryDirectory() as name:
        write_model(arguments.shape, Path(name))
        for _ in range(arguments.rounds):
            ours, peak = time_isoline(Path(name), arguments.side)
            print(f"isoline: {ours:.1f} s, in a peak of {peak / 1e9:.2f} GB", flush=True)
            for dtype, seen in ratios.items():
                patience = arguments.patience * ours
                theirs = time_transformers(Path(name), arguments.side, dtype, patience)
                gc.collect()
                seen.append((theirs or patience) / ours)
                outcome = f"{theirs:.1f} s" if theirs else f"stopped after {patience:.0f} s"
                print(f"transformers in {dtype}: {outcome}", flush=True)
    for dtype, seen in ratios.items():
        ratio = statistics.median(seen)
        print(
            f"{'Over ' if ratio >= arguments.patience else ''}{ratio:.2f} times sooner than {dtype}"
        )


if __name__ == "__main__":
    main()
