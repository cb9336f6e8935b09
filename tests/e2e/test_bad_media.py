"""Bad media gets a 400 that names the part and the cause, and the server goes on."""

import random
import re
import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from harness.logits import serve
from harness.media import (
    CODECS,
    Site,
    ask,
    bmp,
    frames_of_noise,
    heic_images,
    images,
    logprobs,
    png,
    tiff,
    video,
    why_refused,
)
from harness.vision import encoded, noise, save_vision_checkpoint

IMAGES = images() | {name: file for name, (file, _) in heic_images().items()}
VIDEOS = {name: video(frames_of_noise(5), codec) for name, codec in CODECS.items()}
FORMATS = ["jpeg", "png", "webp", "gif", "bmp"]
MORE_FORMATS = ["tiff", "avif", "heic", "jp2", "pnm", "ico"]
JPEG = IMAGES["jpeg-grey"]
NO_IMAGE = "it is not a JPEG, PNG, "


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = save_vision_checkpoint(tmp_path_factory.mktemp("model"))
    with serve(model, "--max-model-len", 256, "--allow-private-media-addresses") as server:
        yield server
        logprobs(server, JPEG)


def patched(contents, at, new):
    return contents[:at] + new + contents[at + len(new) :]


def claiming(width, height):
    """Files of each format whose header has this size, and which hold far fewer pixels."""
    webp = encoded(noise(8, 8), "WEBP", lossless=True)
    avif, heic, jp2 = (IMAGES[name] for name in ["avif-420", "heic-rgb", "jp2-codestream"])
    size, icon = struct.pack(">II", width, height), png(width, height)
    heic = patched(heic, heic.index(b"mdat") + 8, struct.pack(">HH", width, height))
    return {
        "jpeg": patched(JPEG, JPEG.index(b"\xff\xc0") + 5, struct.pack(">HH", height, width)),
        "png": png(width, height),
        "webp": patched(webp, 21, struct.pack("<I", width - 1 | height - 1 << 14)),
        "gif": patched(IMAGES["gif-plain"], 6, struct.pack("<HH", width, height)),
        "bmp": bmp(width, height, 24, b""),
        "tiff": tiff(np.zeros((8, 8, 3), "u1"), tags={256: [width], 257: [height]}),
        "avif": patched(avif, avif.index(b"ispe") + 8, size),
        "heic": patched(heic, heic.index(b"ispe") + 8, size),
        "jp2": patched(patched(jp2, 8, size), 24, size),  # The image's, and its one tile's.
        "pnm": b"P6 %d %d 255\n" % (width, height),
        "ico": IMAGES["ico-png"][:4] + struct.pack("<H4x2H2I", 1, 1, 32, len(icon), 22) + icon,
    }


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", NO_IMAGE),
        (b"<svg/>", NO_IMAGE),
        (b"%PDF-1.7\n", NO_IMAGE),
        (VIDEOS["h264"], NO_IMAGE),
        (bmp(0, 5, 24, b""), "no pixels"),
        (bmp(8, -(2**31), 24, b""), "the limit is 67108864"),
        (bmp(8, 8, 24, bytes(192), 4), "compression 4"),
        (encoded(Image.new("1", (201, 1))), "201 by 1 pixels, and one side may be at most 200"),
        (encoded(Image.new("1", (2, 401))), "2 by 401 pixels, and one side may be at most 200"),
        ("data:image/png;base64,AA*A", "not valid base64"),
        ("data:image/png;base64,AA==AA", "not valid base64"),
        ("data:image/png,AAAA", "must have the form"),
        ("data:image/png;base64", "must have the form"),
        ("", "not a valid data, http, https or file URL"),
        ("/picture.png", "not a valid data, http, https or file URL"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "file",
)
def test_a_bad_image_is_refused_with_its_cause(server, source, cause):
    assert cause in why_refused(server, source)


@pytest.mark.parametrize("name", FORMATS + MORE_FORMATS)
def test_too_many_pixels_are_refused_from_the_header(server, name):
    cause = why_refused(server, claiming(8193, 8192)[name])
    assert cause == "it is 8193 by 8192 pixels, and the limit is 67108864 in all"


@pytest.mark.parametrize("name", FORMATS)
def test_an_image_that_is_cut_short_is_refused(server, name):
    for key, file in IMAGES.items():
        # These have bytes after their first frame's pixels.
        if key.startswith(name) and not key.endswith(("animated", "-bits", "565")):
            for length in (14, 40, len(file) // 2):
                cause = why_refused(server, file[:length])
                assert "damaged" in cause, key
                assert name in cause.lower(), key


def test_a_small_file_cannot_describe_millions_of_parts(server):
    jp2, size = IMAGES["jp2-codestream"], struct.pack(">II", 8000, 8000)
    assert "tiles" in why_refused(server, patched(jp2, 8, size))
    one_tile = patched(patched(jp2, 8, size), 24, size)
    tiny_blocks = patched(one_tile, one_tile.index(b"\xff\x52") + 10, bytes(2))
    assert "code blocks" in why_refused(server, tiny_blocks)
    vast_tile = tiff(np.zeros((8, 8, 3), "u1"), tile=16, tags={322: [8192], 323: [8192]})
    assert "unsupported TIFF" in why_refused(server, vast_tile)


@pytest.mark.parametrize("name", MORE_FORMATS)
def test_half_a_file_is_refused(server, name):
    for key, file in IMAGES.items():
        if key.startswith(name) and not key.endswith(("animated", "pages")):
            assert "damaged" in why_refused(server, file[: len(file) // 2]), key


def test_endless_scans_are_refused(server):
    file = IMAGES["jpeg-progressive"]
    first = file.index(b"\xff\xda")
    first_scan = file[first : file.index(b"\xff\xc4", first)]
    assert "more than 100 scans" in why_refused(server, file[:-2] + first_scan * 100 + file[-2:])


def test_a_million_markers_are_skipped(server):
    """Keeping them, as libjpeg can, takes quadratic time."""
    file = JPEG[:2] + b"\xff\xe1\0\2" * 1_000_000 + JPEG[2:]
    assert np.array_equal(logprobs(server, file), logprobs(server, JPEG))


def test_a_bad_video_is_refused_with_its_cause(server):
    cut = [file[:40] for file in VIDEOS.values()] + [VIDEOS["h264"][: len(VIDEOS["h264"]) // 2]]
    for file in [b"", b"words", JPEG, *cut]:
        assert "it is not a whole MP4" in why_refused(server, file, "video")
    assert "at most 200 times" in why_refused(server, video(frames_of_noise(2, 1608, 8)), "video")


def test_a_video_with_too_many_pixels_is_refused_from_the_header(server):
    avi = video(frames_of_noise(2), ("avi", "ffv1", "bgr0"))
    huge = avi.replace(struct.pack("<II", 32, 24), struct.pack("<II", 8193, 8192))
    assert ask(server, avi, "video").status_code == 200
    assert "more than 67108864 pixels" in why_refused(server, huge, "video")


@pytest.mark.parametrize("container", ["flv", "mpeg"])
def test_too_many_pixels_are_not_decoded_from_a_stream_that_no_header_declares(server, container):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])

    process, codec = Path(f"/proc/{server.process.pid}"), (container, "libx264", "yuv420p")
    frame = av.VideoFrame.from_ndarray(np.zeros((8192 * 3 // 2, 8208), "u1"), "yuv420p")
    huge = video([frame], codec, options={"preset": "ultrafast"})
    assert ask(server, video(frames_of_noise(5), codec), "video").status_code == 200
    (process / "clear_refs").write_text("5")  # Resets the peak.
    before = peak_bytes()
    assert "more than 67108864 pixels" in why_refused(server, huge, "video")
    assert peak_bytes() - before < frame.width * frame.height


def test_pictures_beyond_the_context_are_refused_before_they_are_resized(server):
    for source, kind in [(JPEG, "image"), (VIDEOS["lossless"], "video")]:
        kwargs = {"min_pixels": 2**40, "max_pixels": 2**40}
        cause = why_refused(server, source, kind, mm_processor_kwargs=kwargs)
        assert "maximum context length is 256 tokens" in cause


def test_a_playlist_is_not_followed(server, tmp_path):
    segment = video(frames_of_noise(5), ("mpegts", "libx264", "yuv420p"))
    assert ask(server, segment, "video").status_code == 200
    (tmp_path / "a.ts").write_bytes(segment)
    with Site(segment) as site:
        for target in (f"{site.url}/a.ts", tmp_path / "a.ts"):
            for playlist in (
                f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{target}'\n",
            ):
                assert "it is not a whole MP4" in why_refused(server, playlist.encode(), "video")
        assert site.connections == 0


def mangled(file, rng):
    """Half of the changes are near the start, where the sizes are."""
    result = bytearray(file)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(min(len(result), rng.choice([200, len(result)])))
        new = rng.choice([b"\0", b"\xff", b"\x80", b"\xff" * 4, rng.randbytes(1)])
        result[at : at + rng.choice([len(new)] * 4 + [0, 9])] = new
    return bytes(result[: rng.randrange(len(result))] if rng.random() < 0.2 else result)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", [*FORMATS, *MORE_FORMATS, *VIDEOS])
def test_a_mangled_file_is_served_or_refused(server, name):
    rng = random.Random(name)
    kind = "video" if name in VIDEOS else "image"
    files = [file for key, file in (IMAGES | VIDEOS).items() if key.startswith(name)]
    statuses = set()
    for case in range(60):
        response = ask(
            server, mangled(rng.choice(files), rng), kind, mm_processor_kwargs={"max_pixels": 1024}
        )
        statuses.add(response.status_code)
        if response.status_code != 200:
            assert response.status_code == 400, (case, response.text)
            assert f"content[1].{kind}_url' is refused: " in response.text, case
    assert 400 in statuses
