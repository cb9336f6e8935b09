"""A video gives the frames, timestamps and sizes of transformers' Qwen3VLVideoProcessor."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from transformers.video_utils import VideoMetadata

from harness.logits import errors, serve
from harness.media import CODECS, frames_of_noise, logprobs, part, video
from harness.vision import (
    chat_trace,
    processed,
    save_vision_checkpoint,
    user,
    vision_logits,
    vision_model,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_vision_checkpoint(tmp_path_factory.mktemp("model"))
    with serve(model, "--max-model-len", 4096, env={"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}) as server:
        yield server


@pytest.fixture(scope="module")
def model(server):
    return vision_model(server.model)


def seen(server, file, **fields):
    return logprobs(server, file, "video", **fields)


def conversation(frames, rate, **kwargs):
    """Messages with a lossless video, and what the processor makes of them."""
    messages = [user(part(video(frames, rate=rate), "video"), "what")]
    metadata = VideoMetadata(total_num_frames=len(frames), fps=float(rate))
    if "num_frames" in kwargs:
        kwargs["fps"] = None
    return messages, processed(messages, videos=[frames], video_metadata=[metadata], **kwargs)


@pytest.mark.parametrize(
    ("count", "rate", "kwargs"),
    [
        (23, 6, {}),
        (3, 25, {}),
        (40, Fraction(30000, 1001), {"fps": 4.5}),
        (10, 4, {"num_frames": 7}),
        (3, 1, {"num_frames": 6}),
    ],
    ids=str,
)
def test_frames_are_sampled_as_the_processor_does(server, model, count, rate, kwargs):
    messages, inputs = conversation(frames_of_noise(count), rate, **kwargs)
    trace = chat_trace(server, messages, 1, prompt_logprobs=None, mm_processor_kwargs=kwargs)
    assert errors(trace.rows, vision_logits(model, inputs, trace.tokens)[-1:]).max() < 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_timestamps_and_token_counts_are_those_of_the_processor(server, seed):
    rng = np.random.default_rng(seed)
    count, rate = rng.integers(2, 30).item(), rng.choice([1, 2, 4, 10, 25]).item()
    width, height = rng.choice([5, 12, 20, 36, 61, 100, 150], 2).tolist()
    kwargs = [{}, {"fps": 5}, {"num_frames": 5}, {"cap_pixels_per_frame": True}][seed % 4]
    if seed % 4 == 3:
        kwargs["max_video_tokens"] = 6
    messages, inputs = conversation(np.zeros((count, height, width, 3), "u1"), rate, **kwargs)
    reply = server.call("/tokenize", messages=messages, mm_processor_kwargs=kwargs)
    assert reply["tokens"] == inputs["input_ids"][0].tolist()


def test_media_io_kwargs_set_the_rate_and_bound_the_frames(server):
    file = video(frames_of_noise(24))
    for given, count in [({"fps": 3}, 12), ({"num_frames": 6}, 6), ({"num_frames": 20}, 8)]:
        expected = seen(server, file, mm_processor_kwargs={"num_frames": count})
        assert np.array_equal(seen(server, file, media_io_kwargs={"video": given}), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("codec", ["h264", "vp9"])
def test_a_lossy_video_gives_the_frames_that_pyav_decodes(server, codec):
    texture = frames_of_noise(1, 46, 26)[0]
    moving = np.stack([np.roll(texture, shift, 1) for shift in range(23)])
    file = video(moving, CODECS[codec])
    with av.open(io.BytesIO(file)) as container:
        planes = [frame.to_ndarray() for frame in container.decode(video=0)]
    decoded = [av.VideoFrame.from_ndarray(each, "yuv420p") for each in planes]
    lossless = video(decoded, ("matroska", "ffv1", "yuv420p"))
    assert np.array_equal(seen(server, file), seen(server, lossless))


@pytest.mark.parametrize("rate", [25, Fraction(30000, 1001)], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        "flv flv",
        "flv libx264",
        "mpeg mpeg1video",
        "mpeg mpeg2video",
        "mpeg libx264",
        "mpegts mpeg2video",
        "mpegts mpeg4",
        "mpegts libx264",
        "mp4 mpeg4",
        "asf wmv2",
    ],
)
def test_size_rate_and_length_are_found_where_no_header_has_them(server, kind, rate):
    file = video(frames_of_noise(70, 48, 32), (*kind.split(), "yuv420p"), rate)
    with av.open(io.BytesIO(file)) as container:
        frames = np.stack([each.to_ndarray(format="rgb24") for each in container.decode(video=0)])
    _, inputs = conversation(frames, rate, fps=12)
    messages = [user(part(file, "video"), "what")]
    reply = server.call("/tokenize", messages=messages, mm_processor_kwargs={"fps": 12})
    assert reply["tokens"] == inputs["input_ids"][0].tolist()


def test_a_video_too_short_to_time_has_the_rate_that_its_codec_names(server):
    frames = frames_of_noise(2)
    messages = [user(part(video(frames, ("mpegts", "libx264", "yuv420p"), 2), "video"), "what")]
    _, inputs = conversation(frames, 2)
    assert server.call("/tokenize", messages=messages)["tokens"] == inputs["input_ids"][0].tolist()


@pytest.mark.parametrize(
    "kind", ["webm libvpx", "matroska libx264", "flv libx264", "mpegts libx264", "asf wmv2"]
)
def test_uneven_frames_have_their_average_rate(server, kind):
    pixels, tick = frames_of_noise(61, 32, 32), Fraction(1, 1000)
    frames = [av.VideoFrame.from_ndarray(each, "rgb24") for each in pixels]
    for index, frame in enumerate(frames):
        frame.pts, frame.time_base = 200 * index + index * (60 - index) * 47 % 173, tick
    file = video(frames, (*kind.split(), "yuv420p"), 30, time_base=tick, max_b_frames=0)
    _, inputs = conversation(pixels, 5)
    reply = server.call("/tokenize", messages=[user(part(file, "video"), "what")])
    assert reply["tokens"] == inputs["input_ids"][0].tolist()


def test_a_clock_that_starts_again_does_not_change_the_rate(server):
    frames = frames_of_noise(30, 32, 32)
    file = 2 * video(frames, ("mpegts", "libx264", "yuv420p"), 10)
    _, inputs = conversation(np.concatenate([frames, frames]), 10)
    reply = server.call("/tokenize", messages=[user(part(file, "video"), "what")])
    assert reply["tokens"] == inputs["input_ids"][0].tolist()


def test_colours_follow_the_matrix_and_range_that_a_video_names(server):
    planes = np.random.default_rng(0).integers(90, 166, (4, 3, 24, 32), "u1")
    luma, blue, red = planes.transpose(1, 0, 2, 3).astype(float)
    ours, exact = [], []
    # FFmpeg's numbers for BT.601 and BT.709 with their weights, and for limited and full range.
    for space, of_red, of_blue in [(6, 0.299, 0.114), (1, 0.2126, 0.0722)]:
        for extent, black, lumas, chromas in [(1, 16, 219, 224), (2, 0, 255, 255)]:
            y = (luma - black) / lumas
            r = y + 2 * (1 - of_red) * (red - 128) / chromas
            b = y + 2 * (1 - of_blue) * (blue - 128) / chromas
            g = (y - of_red * r - of_blue * b) / (1 - of_red - of_blue)
            rgb = (255 * np.stack([r, g, b], -1)).round().clip(0, 255).astype("u1")
            exact.append(seen(server, video(rgb)))
            frames = [av.VideoFrame.from_ndarray(each, "yuv444p") for each in planes]
            codec = ("matroska", "ffv1", "yuv444p")
            ours.append(seen(server, video(frames, codec, colorspace=space, color_range=extent)))
    for index, rows in enumerate(ours):
        distances = [np.abs(rows - each).max() for each in exact]
        assert distances.pop(index) < min(distances) / 5


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_upright(server, turns, mirrored):
    frames = frames_of_noise(4)
    file = video(frames, ("mov", "png", "rgb24"), display=(90 * turns, mirrored))
    shown = np.rot90(frames, turns, (1, 2))
    shown = shown[:, :, ::-1] if mirrored else shown
    assert np.array_equal(seen(server, file), seen(server, video(shown)))
