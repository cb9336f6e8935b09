"""Tiny checkpoints with a vision tower, and what transformers makes of pictures with them."""

import base64
import copy
import functools
import io
from unittest import mock

import av
import numpy as np
import torch
import transformers
from PIL import Image

from harness.checkpoints import ANY_SIZE, SHAPE, randomize, tiny_tokenizer
from harness.families import FAMILIES
from harness.logits import Trace

START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    f"{{% if part.type == 'image' %}}{START}{IMAGE}{END}"
    f"{{% elif part.type == 'video' %}}{START}{VIDEO}{END}"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

PATCH = 4  # So a token is 8 pixels a side.
TOWER = {
    "depth": 3,
    "hidden_size": 60,
    "intermediate_size": 83,
    "num_heads": 3,
    "patch_size": PATCH,
    "num_position_embeddings": 25,
    "out_hidden_size": SHAPE["hidden_size"],
}


@functools.cache
def tiny_processor():
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": [START, END, IMAGE, VIDEO]})
    shared = {"patch_size": PATCH, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessorPil(
            size={"shortest_edge": 256, "longest_edge": 16384}, **shared
        ),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(
            size={"shortest_edge": 256, "longest_edge": 32768}, **shared
        ),
        chat_template=TEMPLATE,
    )


def token_of(name):
    return tiny_processor().tokenizer.convert_tokens_to_ids(name)


def save_vision_checkpoint(
    folder, family="qwen3_vl", dtype=torch.float32, tower=None, text=None, **outer
):
    processor = tiny_processor()
    # A low base turns every pair far enough for a wrong axis to show.
    rotary = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [3, 2, 2]}
    names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    ids = processor.tokenizer.convert_tokens_to_ids([START, END, IMAGE, VIDEO])
    config = transformers.AutoConfig.for_model(
        family,
        text_config=SHAPE | FAMILIES[family].shape | {"rope_parameters": rotary} | (text or {}),
        vision_config=TOWER | FAMILIES[family].tower | (tower or {}),
        **dict(zip(names, ids, strict=True)) | outer,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, **ANY_SIZE)
    randomize(model).to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(contents):
    return "data:application/octet-stream;base64," + base64.b64encode(contents).decode()


def video(frames, rate):
    """A part that holds these images without loss."""
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", rate=rate)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return {"type": "video_url", "video_url": {"url": data_url(file.getvalue())}}


def user(*parts):
    """A message of texts, images, and parts that are ready."""

    def part(each):
        if isinstance(each, Image.Image):
            return {"type": "image_url", "image_url": {"url": data_url(encoded(each))}}
        return {"type": "text", "text": each} if isinstance(each, str) else each

    return {"role": "user", "content": [part(each) for each in parts]}


def chat_trace(server, messages, new_tokens=6, **fields):
    """Like harness.logits.trace. With prompt_logprobs=None, only the reply has rows."""
    body = {
        "messages": messages,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "logit_bias": {token_of(IMAGE): -100, token_of(VIDEO): -100},  # transformers refuses them.
        "logprobs": True,
        "top_logprobs": -1,
        "prompt_logprobs": -1,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    reply = server.call("/v1/chat/completions", **body | fields)
    choice = reply["choices"][0]
    rows = [
        {int(token): entry["logprob"] for token, entry in row.items()}
        for row in (reply["prompt_logprobs"] or [None])[1:]
    ] + [
        {int(top["token"].removeprefix("token_id:")): top["logprob"] for top in row["top_logprobs"]}
        for row in choice["logprobs"]["content"]
    ]
    return Trace(
        tokens=reply["prompt_token_ids"] + choice["token_ids"],
        rows=np.array([[row[token] for token in range(len(row))] for row in rows]),
    )


def width_then_height(image, size, *arguments, resize=Image.Image.resize, **options):
    """The order of torchvision. For some shapes, Pillow takes the other and rounds differently."""
    wide = resize(image, (size[0], image.height), *arguments, **options)
    return resize(wide, size, *arguments, **options)


def processed(messages, **media):
    """The processor's inputs for messages in the API's form, given their images= and videos=."""
    plain = copy.deepcopy(messages)
    for message in plain:
        for part in message["content"] if isinstance(message["content"], list) else ():
            part["type"] = part["type"].removesuffix("_url")
    processor = tiny_processor()
    text = processor.tokenizer.apply_chat_template(
        plain, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
    )
    with mock.patch.object(Image.Image, "resize", width_then_height):
        return dict(processor(text=[text], return_tensors="pt", **media))


def vision_model(folder, dtype="float32"):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=getattr(torch, dtype), **ANY_SIZE
    )


def vision_logits(model, inputs, tokens):
    """The logits that follow each token but the last. They must begin as the processor's do."""
    prompt = inputs["input_ids"][0].tolist()
    assert tokens[: len(prompt)] == prompt
    reply = len(tokens) - 1 - len(prompt)
    kinds = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, reply))
    media = {key: value for key, value in inputs.items() if "pixel" in key or "grid" in key}
    with torch.no_grad():
        outputs = model(input_ids=torch.tensor([tokens[:-1]]), mm_token_type_ids=kinds, **media)
    return outputs.logits[0].double().numpy()
