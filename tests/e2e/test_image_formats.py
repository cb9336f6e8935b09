"""The model sees what Pillow sees in a file, at the size that transformers' processor gives it.

Logprobs stand for pixels: they have the same bits only if the pixels are the same.
"""

import numpy as np
import pytest
import transformers
from PIL import Image

from harness.logits import serve
from harness.media import as_shown, heic_images, images, logprobs, part
from harness.vision import (
    IMAGE,
    PATCH,
    data_url,
    encoded,
    noise,
    save_vision_checkpoint,
    tiny_processor,
    user,
)

FILES = images()
HEIC = heic_images()
SIDE = 2 * PATCH


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_vision_checkpoint(tmp_path_factory.mktemp("model"))
    with serve(model, "--max-model-len", 4096, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}) as server:
        yield server


@pytest.fixture(scope="module")
def processor():
    return tiny_processor()


def same(server, file, plain, **fields):
    return np.array_equal(logprobs(server, file, **fields), logprobs(server, plain))


def test_one_level_of_one_pixel_changes_the_logprobs(server):
    pixels = np.array(noise(48, 24))
    pixels[-1, -1, -1] ^= 1
    assert not same(server, encoded(Image.fromarray(pixels)), encoded(noise(48, 24)))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_of_pillow(server, name):
    assert same(server, FILES[name], as_shown(FILES[name]))


@pytest.mark.sanitize
@pytest.mark.parametrize("name", HEIC)
def test_heic_gives_the_pixels_that_went_into_it(server, name):
    file, pixels = HEIC[name]
    assert same(server, file, encoded(Image.fromarray(pixels)))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG2000", "PPM"])
def test_grey_of_16_bits_is_scaled_where_pillow_would_clip_it(server, kind):
    levels = np.random.default_rng(0).integers(0, 65536, (24, 48), "u2")
    narrow = Image.fromarray((levels >> 8).astype("u1")).convert("RGB")
    assert same(server, encoded(Image.fromarray(levels), kind), encoded(narrow))


@pytest.mark.parametrize(
    "name", ["gif-transparent", *(name for name in FILES if name.endswith("-alpha"))]
)
def test_the_background_can_be_chosen(server, name):
    kwargs = {"image": {"rgba_background_color": [200, 0, 90]}}
    assert same(server, FILES[name], as_shown(FILES[name], (200, 0, 90)), media_io_kwargs=kwargs)


@pytest.mark.parametrize("declared", ["image/png", "video/mp4", "text/plain;charset=utf-8", ""])
def test_the_declared_type_is_ignored(server, declared):
    url = data_url(FILES["webp-lossy"]).replace("application/octet-stream", declared)
    assert same(server, url, as_shown(FILES["webp-lossy"]))


def test_base64_may_be_url_safe_unpadded_and_in_lines(server):
    file = FILES["bmp-of-pillow"] + b"\xff\xff\xfe\xfb"
    start, digits = data_url(file).split(",")
    assert {"+", "/", "="} <= set(digits)
    digits = digits.translate(str.maketrans("+/", "-_", "="))
    assert same(server, f"{start},{digits[:76]}\r\n{digits[76:]}", file)


@pytest.mark.parametrize(
    "size", [(45, 27), (5, 3), (64, 30), (30, 64), (301, 203), (900, 11), (11, 900)], ids=str
)
def test_resizing_is_two_passes_of_pillow_and_within_a_level_of_torchvision(
    server, processor, size
):
    image, settings = noise(*size), processor.image_processor
    default = transformers.Qwen2VLImageProcessor(patch_size=PATCH, size=dict(settings.size))
    levels = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    expected = default(image, **levels)
    _, height, width = (PATCH * expected["image_grid_thw"][0]).tolist()
    ours = image.resize((width, image.height), Image.BICUBIC).resize((width, height), Image.BICUBIC)
    assert same(server, encoded(image), encoded(ours))
    patches = default(ours, do_resize=False, **levels)["pixel_values"]
    assert (patches.int() - expected["pixel_values"].int()).abs().max() <= 1


def counted(server, processor, file, **kwargs):
    reply = server.call("/tokenize", messages=[user(part(file))], mm_processor_kwargs=kwargs)
    return reply["tokens"].count(processor.tokenizer.convert_tokens_to_ids(IMAGE))


@pytest.mark.parametrize("limits", [(256, 16384), (3000, 5000), (1, 64)], ids=str)
def test_token_counts_are_those_of_the_processor(server, processor, limits):
    ties = [(SIDE * n + PATCH, SIDE * m + PATCH) for n in range(5) for m in (0, 1, 2, 15)]
    edges = [(1, 1), (200, 1), (1, 200), (16, 16), (128, 128), (132, 128), (133, 128), (256, 256)]
    seeded = np.exp(np.random.default_rng(0).uniform(1, 6.2, (70, 2))).astype(int).tolist()
    kwargs = {"size": {"shortest_edge": limits[0], "longest_edge": limits[1]}}
    for width, height in ties + edges + seeded:
        if max(width, height) > 200 * min(width, height):
            continue
        patches = processor.image_processor.get_number_of_image_patches(height, width, kwargs)
        file = encoded(Image.new("1", (width, height)))
        assert counted(server, processor, file, **kwargs) == patches // 4, (width, height)


def test_a_large_photo_is_held_to_max_pixels(server, processor):
    kwargs = {"size": {"shortest_edge": 256, "longest_edge": 200_704}}
    patches = processor.image_processor.get_number_of_image_patches(4000, 6000, kwargs)
    file = encoded(Image.new("L", (6000, 4000)), "JPEG")
    assert counted(server, processor, file, max_pixels=200_704) == patches // 4
