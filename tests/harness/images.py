"""Tiny checkpoints of the families that take images and no video, and transformers' inputs."""

import copy
import dataclasses
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from PIL import Image

from harness.checkpoints import ANY_SIZE, randomize, tiny_config, tiny_tokenizer
from harness.vision import END, IMAGE, START, TEMPLATE, VIDEO, token_of, width_then_height

SIGLIP = {"hidden_size": 60, "intermediate_size": 83, "num_hidden_layers": 2}
SIGLIP |= {"num_attention_heads": 3, "patch_size": 3, "layer_norm_eps": 1e-2}
LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
GEMMA4 = {"patch_size": 2, "pooling_kernel_size": 3}
GEMMA4_TOWER = GEMMA4 | {"hidden_size": 44, "intermediate_size": 83, "num_hidden_layers": 2}
GEMMA4_TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
GEMMA4_TOWER |= {"position_embedding_size": 420, "use_clipped_linears": True, "standardize": True}
GEMMA_TOKENS = {"boi": START, "eoi": END, "image": IMAGE}


def tokenizer_with(**named):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": [START, END, IMAGE, VIDEO]})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token=tokenizer.eos_token,
        pad_token="<|endoftext|>",
        extra_special_tokens={f"{name}_token": token for name, token in named.items()},
    )


def template_with(placeholder):
    return TEMPLATE.replace(START + IMAGE + END, placeholder)


def gemma3_processor():
    images = transformers.Gemma3ImageProcessorPil(size={"height": 36, "width": 36}, **LEVELS)
    return transformers.Gemma3Processor(
        images, tokenizer_with(**GEMMA_TOKENS), template_with(START), image_seq_length=36
    )


def gemma4_processor(name):
    def make():
        parts = {
            "image_processor": getattr(transformers, f"{name}ImageProcessor")(
                max_soft_tokens=70, **GEMMA4
            ),
            "video_processor": getattr(transformers, f"{name}VideoProcessor")(),
            "feature_extractor": getattr(transformers, f"{name}AudioFeatureExtractor")(),
        }
        tokenizer = tokenizer_with(**GEMMA_TOKENS, audio=VIDEO, boa=VIDEO, eoa=VIDEO)
        return getattr(transformers, f"{name}Processor")(
            **parts, tokenizer=tokenizer, chat_template=template_with(IMAGE)
        )

    return make


def idefics3_processor():
    sizes = {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 24}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, **LEVELS)
    return transformers.Idefics3Processor(images, tokenizer_with(), 16, template_with("<image>"))


@dataclasses.dataclass
class Wrapper:
    text: str  # The row of its language model.
    tower: dict
    processor: Callable
    outer: dict = dataclasses.field(default_factory=dict)
    text_keys: dict = dataclasses.field(default_factory=dict)


GEMMA4_IDS = {f"{name}_token_id": token_of(token) for name, token in GEMMA_TOKENS.items()}
BOTH_WAYS = {"use_bidirectional_attention": "vision", "pad_token_id": 5}
IDEFICS3 = Wrapper("llama", SIGLIP | {"image_size": 24}, idefics3_processor)
IMAGE_FAMILIES = {
    "gemma3": Wrapper(
        "gemma3_text",
        SIGLIP | {"image_size": 36, "vision_use_head": False},
        gemma3_processor,
        {f"{name}_token_index": token_of(token) for name, token in GEMMA_TOKENS.items()}
        | {"mm_tokens_per_image": 36},
    ),
    "gemma4": Wrapper(
        "gemma4_text", GEMMA4_TOWER, gemma4_processor("Gemma4"), GEMMA4_IDS, BOTH_WAYS
    ),
    "gemma4_unified": Wrapper(
        "gemma4_unified_text",
        GEMMA4 | {"mm_embed_dim": 45, "output_proj_dims": 45, "mm_posemb_size": 140},
        gemma4_processor("Gemma4Unified"),
        GEMMA4_IDS,
        BOTH_WAYS,
    ),
    "idefics3": IDEFICS3,
    "smolvlm": IDEFICS3,
}


def save_image_checkpoint(folder, family, tower=None, **text_keys):
    row = IMAGE_FAMILIES[family]
    processor = row.processor()
    outer = row.outer or {"image_token_id": processor.image_token_id}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny_config(row.text, **row.text_keys | text_keys),
        vision_config=row.tower | (tower or {}),
        tie_word_embeddings=False,
        **outer,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, **ANY_SIZE)
    randomize(model.float()).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def by_pillow(image, size, interpolation, antialias):
    """In place of torchvision's resize, which is only within a level of Pillow's."""
    assert antialias
    stored = Image.fromarray(image.permute(1, 2, 0).numpy())
    resized = width_then_height(stored, size[::-1], Image.Resampling(interpolation))
    return (
        torch.tensor(bytearray(resized.tobytes()), dtype=torch.uint8)
        .view(*size, 3)
        .permute(2, 0, 1)
    )


def image_inputs(family, messages, images, **options):
    """The processor's inputs for messages in the API's form."""
    plain = copy.deepcopy(messages)
    for part in (part for message in plain for part in message["content"]):
        part["type"] = part["type"].removesuffix("_url")
    processor = IMAGE_FAMILIES[family].processor()
    text = processor.tokenizer.apply_chat_template(
        plain, chat_template=processor.chat_template, tokenize=False, add_generation_prompt=True
    )
    with (
        mock.patch.object(Image.Image, "resize", width_then_height),
        mock.patch("torchvision.transforms.v2.functional.resize", by_pillow),
    ):
        return dict(processor(text=[text], images=[images], return_tensors="pt", **options))


def image_logits(model, inputs, tokens):
    """The logits that follow each token but the last. They must begin as the processor's do."""
    prompt = inputs["input_ids"][0].tolist()
    assert tokens[: len(prompt)] == prompt
    media = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
    for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        media[key] = torch.nn.functional.pad(inputs[key], (0, len(tokens) - 1 - len(prompt)))
    if model.config.model_type == "gemma4_unified":
        # Its `forward` alone lets full layers see ahead, unlike its `generate` and Google's code.
        media["attention_mask"] = model.create_masks_for_generate(
            model.config, torch.zeros(1, len(tokens) - 1, 1), None, None, None, **media
        )
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens[:-1]]), **media).logits[0].double().numpy()
