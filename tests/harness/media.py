"""Files of every image and video format, and a loopback server that hands them out."""

import collections
import contextlib
import http.server
import io
import itertools
import ssl
import struct
import threading
import zlib

import av
import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from harness.program import PATIENCE
from harness.vision import chat_trace, data_url, encoded, noise, user

CHAT = "/v1/chat/completions"
WIDTH, HEIGHT = 45, 27  # Odd, so that rows are padded and blocks are cut.
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
ADAM7 += [(0, 1, 1, 2)]  # Each pass's first x and y, and its steps.
CODECS = {
    "h264": ("mp4", "libx264", "yuv420p"),
    "vp9": ("webm", "libvpx-vp9", "yuv420p"),
    "mpeg4": ("avi", "mpeg4", "yuv420p"),
    "lossless": ("matroska", "ffv1", "bgr0"),
}


def part(source, kind="image"):
    """For a URL, or a file's contents."""
    url = source if isinstance(source, str) else data_url(source)
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def logprobs(server, source, kind="image", **fields):
    messages = [user(part(source, kind), "what")]
    return chat_trace(server, messages, 1, prompt_logprobs=None, **fields).rows


def ask(server, source, kind="image", **fields):
    body = {"messages": [user("look", part(source, kind))], "max_tokens": 1}
    return server.post(CHAT, body | fields)


def why_refused(server, source, kind="image", **fields):
    """Expects a 400 that names the part, and returns the cause."""
    response = ask(server, source, kind, **fields)
    assert response.status_code == 400, response.text
    name, _, cause = response.json()["error"]["message"].partition(" is refused: ")
    assert name == f"'messages[0].content[1].{kind}_url'", response.text
    return cause


def as_shown(contents, background=(255, 255, 255)):
    """A plain PNG of what Pillow sees in a file."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).convert("RGBA")
    result = Image.new("RGB", image.size, background)
    result.paste(image, mask=image)
    return encoded(result)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def png_text(keyword, text):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(keyword, text, zip=True)
    return chunks


def png(width, height, depth=8, colour=2, rows=b"", interlaced=False):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + zlib.crc32(name + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def interlaced_png(pixels):
    """Of RGB or RGBA, in 8 or 16 bits. Pillow writes neither Adam7 nor deep colour."""
    height, width, channels = pixels.shape
    stored = pixels.astype(pixels.dtype.newbyteorder(">"))
    rows = b"".join(b"\0" + row.tobytes() for x, y, dx, dy in ADAM7 for row in stored[y::dy, x::dx])
    return png(width, height, 8 * pixels.itemsize, {3: 2, 4: 6}[channels], rows, True)


def bmp(width, height, bits, data, compression=0, masks=()):
    extra = struct.pack(f"<{len(masks)}I", *masks).ljust(68 if masks else 0, b"\0")
    palette = np.random.default_rng(0).bytes(4 << bits) if bits <= 8 else b""
    header = struct.pack("<IiiHHI20x", 40 + len(extra), width, height, 1, bits, compression)
    start = 14 + len(header + extra + palette)
    return b"BM" + struct.pack("<I4xI", start + len(data), start) + header + extra + palette + data


def runs(bits):
    """Each row is a run, six pixels as they are, and another run."""
    take = np.random.default_rng(1).bytes
    rows = (
        b"\x0b" + take(1) + b"\0\6" + take(6 if bits == 8 else 4) + b"\x1c" + take(1) + b"\0\0"
        for _ in range(HEIGHT)
    )
    return bmp(WIDTH, HEIGHT, bits, b"".join(rows) + b"\0\1", {8: 1, 4: 2}[bits])


def tiff(pixels, photometric=2, order="<", tile=None, planar=False, tags=None):
    """Deflated, in layouts that Pillow reads and does not write. `tags` are lists by number."""
    height, width, channels = pixels.shape
    stored = pixels.astype(pixels.dtype.newbyteorder(order))
    blocks = np.split(stored, channels, axis=2) if planar else [stored]
    if tile:
        padded = [np.pad(b, [(0, -height % tile), (0, -width % tile), (0, 0)]) for b in blocks]
        corners = [(y, x) for y in range(0, height, tile) for x in range(0, width, tile)]
        blocks = [b[y : y + tile, x : x + tile] for b in padded for y, x in corners]
    blocks = [zlib.compress(block.tobytes()) for block in blocks]
    sizes = [len(block) for block in blocks]
    starts = list(itertools.accumulate(sizes[:-1], initial=8))
    fields = {256: [width], 257: [height], 258: [8 * pixels.itemsize] * channels, 259: [8]}
    fields |= {262: [photometric], 277: [channels], 284: [1 + planar]}
    fields |= {322: [tile], 323: [tile]} if tile else {}
    fields |= {324: starts, 325: sizes} if tile else {273: starts, 279: sizes}
    data, entries = b"".join(blocks) + bytes(sum(sizes) % 2), []
    for tag, values in sorted((fields | (tags or {})).items()):
        kind, letter = (4, "I") if tag in (273, 279, 324, 325) else (3, "H")
        value = struct.pack(f"{order}{len(values)}{letter}", *values)
        if len(value) > 4:
            value, data = struct.pack(f"{order}I", 8 + len(data)), data + value
        entries.append(struct.pack(f"{order}HHI4s", tag, kind, len(values), value))
    header = struct.pack(f"{order}2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(entries)) + b"".join(entries) + bytes(4)


def heic(tiles, size, matrix, turns=0):
    """Of PyAV's frames side by side, without loss, and cut to `size`. Phones save such grids.

    `matrix` is the number of its colour matrix, and `turns` are quarters anticlockwise.
    """

    def box(name, *parts):
        return (8 + sum(map(len, parts))).to_bytes(4) + name + b"".join(parts)

    def found(name, file):
        start = file.index(name) - 4
        return file[start : start + int.from_bytes(file[start : start + 4])]

    options = {"x265-params": "lossless=1:bframes=0:info=0:pools=none:log-level=none"}
    codec = ("mp4", "libx265", tiles[0].format.name)
    tags = {"colorspace": matrix, "color_range": 2}
    clips = [video([tile], codec, options=dict(options), **tags) for tile in tiles]
    items = [struct.pack(">3xB2H", len(tiles) - 1, *size), *(found(b"mdat", c)[8:] for c in clips)]
    kinds, ids = [b"grid"] + [b"hvc1"] * len(tiles), range(1, len(items) + 1)
    properties = [
        box(b"ispe", struct.pack(">4x2I", *size)),
        box(b"colr", b"nclx", struct.pack(">3HB", 1, 13, matrix, 0x80)),
        box(b"irot", bytes([turns])),
        found(b"hvcC", clips[0]),
        box(b"ispe", struct.pack(">4x2I", tiles[0].width, tiles[0].height)),
    ]
    # Properties count from one, and the high bit marks those that a reader must understand.
    uses = [b"\0\1\3\1\2\x83", *(i.to_bytes(2) + b"\3\x84\5\2" for i in ids[1:])]
    entries = [box(b"infe", struct.pack(">B2xBH2x4sx", 2, i > 1, i, kinds[i - 1])) for i in ids]

    def head(start):
        starts = itertools.accumulate(map(len, items), initial=start)
        places = [struct.pack(">H2xH2I", i, 1, next(starts), len(items[i - 1])) for i in ids]
        return box(b"ftyp", b"heic", bytes(4), b"mif1heic") + box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">4xH", 1)),
            box(b"iinf", struct.pack(">4xH", len(ids)), *entries),
            box(
                b"iref",
                bytes(4),
                box(b"dimg", np.array([1, len(tiles), *ids[1:]], ">u2").tobytes()),
            ),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", len(ids).to_bytes(8), *uses)),
            box(b"iloc", struct.pack(">4xBxH", 0x44, len(ids)), *places),
        )

    return head(len(head(0)) + 8) + box(b"mdat", *items)


def heic_images():
    """Files by name, each with the pixels that went into it, as Pillow does not read them."""
    rgb = np.array(noise(128, 64))
    luma = 60 + rgb[..., 0] // 2
    # In BT.601, this chroma adds so nearly whole levels that every way of rounding agrees.
    chroma, added = np.repeat(np.array([102, 163], "u1"), 16 * 64).reshape(32, 64), [49, -16, -46]
    exact = [av.VideoFrame.from_ndarray(half.copy(), "gbrp") for half in np.hsplit(rgb, 2)]
    usual = [
        av.VideoFrame.from_ndarray(np.vstack([y, chroma]), "yuv420p") for y in np.hsplit(luma, 2)
    ]
    tinted = (luma[..., None] + added).astype("u1")
    return {
        "heic-rgb": (heic(exact, (128, 64), 0), rgb),
        "heic-420": (heic(usual, (100, 50), 6), tinted[:50, :100]),
        "heic-turned": (heic(usual, (100, 50), 6, turns=3), np.rot90(tinted[:50, :100], 3)),
    }


def images():
    """Files by names that begin with their format."""
    rng = np.random.default_rng(0)
    rgb, other = noise(WIDTH, HEIGHT), noise(WIDTH, HEIGHT, 1)
    rgba = Image.fromarray(rng.integers(0, 256, (HEIGHT, WIDTH, 4), "u1"))
    inks = Image.frombytes("CMYK", rgba.size, rgba.tobytes())
    grey, palette, raw = rgb.convert("L"), rgb.quantize(16), rng.bytes(4 * WIDTH * HEIGHT)
    animated = {"save_all": True, "append_images": [other]}
    xmp, digits = b'<rdf:Description tiff:Orientation="6"/>', exif(8).hex()
    element = PngImagePlugin.iTXt("<tiff:Orientation>5</tiff:Orientation>", "", "")
    profile = f"\nexif\n{len(digits) // 2:8}\n{digits[:40]}\n{digits[40:]}\n"
    turned = encoded(rgb, "JPEG", exif=exif(6))
    bilevel, deep = rgb.convert("1"), rng.integers(0, 65536, (HEIGHT, WIDTH, 3), "u2")
    squeezes = ["raw", "packbits", "tiff_lzw", "tiff_adobe_deflate", "jpeg"]
    faxes = ["raw", "tiff_ccitt", "group3", "group4"]
    modes = {"grey": grey, "palette": palette, "cmyk": inks, "alpha": rgba}
    modes |= {"grey-alpha": rgba.convert("LA")}
    square = rgba.resize((48, 48))
    icons = {"sizes": [(16, 16), (48, 48), (32, 32)]}
    bitmaps = {"sizes": [(48, 48)], "bitmap_format": "bmp"}
    return {
        **{f"jpeg-subsampling-{n}": encoded(rgb, "JPEG", subsampling=n) for n in range(3)},
        **{f"jpeg-orientation-{n}": encoded(rgb, "JPEG", exif=exif(n)) for n in range(1, 9)},
        "jpeg-xmp": encoded(rgb, "JPEG", xmp=xmp),
        "jpeg-exif-over-xmp": encoded(rgb, "JPEG", xmp=xmp, exif=exif(1)),
        "jpeg-stray-bytes": turned.replace(b"\xff\xe1", b"\xff\0stray\xff\xe1", 1),
        "jpeg-progressive": encoded(rgb, "JPEG", progressive=True),
        "jpeg-grey": encoded(grey, "JPEG"),
        "jpeg-cmyk": encoded(inks, "JPEG"),
        "png-alpha": encoded(rgba),
        "png-grey-alpha": encoded(rgba.convert("LA")),
        "png-1-bit": encoded(rgb.convert("1")),
        "png-palette": encoded(palette, transparency=bytes(range(0, 256, 17))),
        "png-colour-key": encoded(grey, transparency=grey.getpixel((9, 9))),
        "png-interlaced": interlaced_png(np.array(rgb)),
        "png-16-bits": interlaced_png(rng.integers(0, 65536, (HEIGHT, WIDTH, 4), "u2")),
        "png-orientation": encoded(rgb, exif=exif(6)),
        "png-xmp": encoded(rgb, pnginfo=png_text("XML:com.adobe.xmp", element)),
        "png-exif-as-text": encoded(rgb, pnginfo=png_text("Raw profile type exif", profile)),
        "webp-xmp": encoded(rgb, "WEBP", xmp=xmp),
        "webp-lossy": encoded(rgb, "WEBP"),
        "webp-lossy-alpha": encoded(rgba, "WEBP"),
        "webp-lossless": encoded(rgb, "WEBP", lossless=True),
        "webp-lossless-alpha": encoded(rgba, "WEBP", lossless=True, exact=True),
        "webp-animated": encoded(rgb, "WEBP", **animated),
        "webp-orientation": encoded(rgb, "WEBP", exif=exif(8)),
        "gif-plain": encoded(palette, "GIF", interlace=False),
        "gif-interlaced": encoded(palette, "GIF", interlace=True),
        "gif-transparent": encoded(palette, "GIF", transparency=3),
        "gif-animated": encoded(rgb, "GIF", **animated),
        **{f"bmp-{n}-bits": bmp(WIDTH, HEIGHT, n, raw) for n in (1, 4, 8, 16, 24, 32)},
        "bmp-of-pillow": encoded(rgb, "BMP"),
        "bmp-top-down": bmp(WIDTH, -HEIGHT, 24, raw),
        "bmp-565": bmp(WIDTH, HEIGHT, 16, raw, 3, [0xF800, 0x7E0, 0x1F]),
        "bmp-alpha": bmp(WIDTH, HEIGHT, 32, raw, 3, [0xFF0000, 0xFF00, 0xFF, 0xFF000000]),
        "bmp-runs-8": runs(8),
        "bmp-runs-4": runs(4),
        "mpo": encoded(rgb, "MPO", **animated),
        "mpo-orientation": encoded(rgb, "MPO", exif=exif(6), **animated),
        **{f"tiff-{name}": encoded(rgb, "TIFF", compression=name) for name in squeezes},
        **{f"tiff-1-bit-{name}": encoded(bilevel, "TIFF", compression=name) for name in faxes},
        **{f"tiff-{name}": encoded(image, "TIFF") for name, image in modes.items()},
        **{f"tiff-orientation-{n}": encoded(rgb, "TIFF", tiffinfo={274: n}) for n in range(1, 9)},
        "tiff-fax": encoded(bilevel, "TIFF", compression="group4", tiffinfo={262: 0, 266: 2}),
        "tiff-predictor": encoded(rgb, "TIFF", compression="tiff_lzw", tiffinfo={317: 2}),
        "tiff-strips": encoded(rgb, "TIFF", compression="tiff_lzw", strip_size=3 * WIDTH * 4),
        "tiff-jpeg-ycbcr": encoded(rgb.convert("YCbCr"), "TIFF", compression="jpeg"),
        "tiff-pages": encoded(rgb, "TIFF", save_all=True, append_images=[noise(20, 60)]),
        "tiff-big": encoded(rgb, "TIFF", big_tiff=True),
        "tiff-tiles": tiff(np.array(rgb), tile=16),
        "tiff-turned-tiles": tiff(np.array(rgb), tile=16, tags={274: [6]}),
        "tiff-planes": tiff(np.array(rgb), planar=True),
        "tiff-white-is-zero": tiff(np.array(grey)[..., None], photometric=0),
        "tiff-premultiplied": tiff(np.array(rgba.convert("RGBa")), tags={338: [1]}),
        "tiff-spare-channel": tiff(np.array(rgba), tags={338: [0]}),
        "tiff-16-bits": tiff(deep),
        "tiff-16-bits-big-endian": tiff(deep, order=">"),
        **{f"avif-{s}": encoded(rgb, "AVIF", subsampling=":".join(s)) for s in ["420", "444"]},
        **{f"avif-orientation-{n}": encoded(rgb, "AVIF", exif=exif(n)) for n in range(2, 9)},
        "avif-limited-range": encoded(rgb, "AVIF", range="limited"),
        "avif-grey": encoded(grey, "AVIF", subsampling="4:0:0"),
        "avif-alpha": encoded(rgba, "AVIF"),
        "avif-animated": encoded(rgb, "AVIF", **animated),
        "jp2-lossless": encoded(rgb, "JPEG2000"),
        "jp2-lossy": encoded(rgb, "JPEG2000", irreversible=True, mct=1, quality_layers=[4]),
        "jp2-codestream": encoded(rgb, "JPEG2000", no_jp2=True),
        "jp2-tiles": encoded(rgb, "JPEG2000", tile_size=(16, 16), num_resolutions=3),
        "jp2-grey": encoded(grey, "JPEG2000"),
        "jp2-alpha": encoded(rgba, "JPEG2000"),
        "pnm-1-bit": encoded(bilevel, "PPM"),
        "pnm-grey": encoded(grey, "PPM"),
        "pnm-colour": encoded(rgb, "PPM"),
        "pnm-comments": b"P6\n# SANE data follows\n45 # wide\n27\n255\n" + rgb.tobytes(),
        "pnm-few-levels": b"P5 45 27 63\n" + (np.array(grey) % 64).tobytes(),
        "pnm-16-bits": b"P6 45 27 65535\n" + deep.tobytes(),
        "pnm-text-1-bit": b"P1 45 27\n" + b"".join(b"%d" % (x & 1) for x in grey.tobytes()),
        "pnm-text-grey": b"P2 45 27 255\n" + b"".join(b"%d " % x for x in grey.tobytes()),
        "pnm-text-colour": b"P3 45 27 255\n" + b"".join(b"%d\n" % x for x in rgb.tobytes()),
        "ico-png": encoded(square, "ICO", **icons),
        "ico-bitmap-alpha": encoded(square, "ICO", **bitmaps | icons),
        "ico-bitmap-colour": encoded(square.convert("RGB"), "ICO", **bitmaps),
        "ico-bitmap-mask": encoded(square.convert("RGB").quantize(16), "ICO", **bitmaps)[:-99]
        + raw[:99],
    }


def frames_of_noise(count, width=32, height=24):
    return np.random.default_rng(count).integers(0, 256, (count, height, width, 3), "u1")


def video(frames, codec=CODECS["lossless"], rate=6, display=None, **tags):
    """Of RGB arrays or PyAV's frames. `display` is degrees anticlockwise, and whether to mirror."""
    if isinstance(frames, np.ndarray):
        frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(x), "rgb24") for x in frames]
    file = io.BytesIO()
    with av.open(file, "w", codec[0], container_options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(codec[1], rate=rate)
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, codec[2]
        for name, value in ({"thread_count": 1} | tags).items():
            setattr(stream.codec_context, name, value)
        if display:
            stream.set_display_rotation(display[0], hflip=display[1])
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


class Site(http.server.ThreadingHTTPServer):
    """Serves `contents` on a loopback address, and misbehaves as a path asks."""

    def __init__(self, contents, host="127.0.0.1", certificate=None):
        super().__init__((host, 0), _Handler)
        self.contents = contents
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if certificate else 'http'}://{host}:{self.server_port}"
        self.connections = 0
        self.paths = []
        self.gates = collections.defaultdict(threading.Event)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        for gate in list(self.gates.values()):
            gate.set()
        self.shutdown()
        self.server_close()

    def shutdown_request(self, request):
        """Without TLS's closing message, a body of no stated length counts as cut short."""
        if isinstance(request, ssl.SSLSocket):
            with contextlib.suppress(OSError):
                request.unwrap()
        super().shutdown_request(request)

    def verify_request(self, *_):
        self.connections += 1
        return True


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, action, argument = f"{self.path}/".split("/", 2)
        argument = argument.removesuffix("/")
        try:
            if action == "to":
                self.answer(302, Location=argument)
            elif action == "hops" and argument != "0":
                self.answer(307, Location=f"/hops/{int(argument) - 1}")
            elif action == "status":
                self.answer(int(argument), self.server.contents)
            elif action == "claims":
                self.answer(200, self.server.contents, **{"Content-Length": argument})
            elif action == "mebibytes":
                self.answer(200)
                for _ in range(int(argument)):
                    self.wfile.write(bytes(1 << 20))
            else:
                if action == "held":
                    self.server.gates[argument].wait(PATIENCE)
                self.answer(200, self.server.contents, **{"Content-Type": "text/html"})
        except ConnectionError:
            pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
