"""Files of every image and video format, and a loopback server that hands them out."""

import collections
import http.server
import io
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
