"""Draws `isoline bench`'s results under the machine's limits, and prints each one's share."""

import argparse
import json
import math
import statistics
import subprocess
from pathlib import Path
from typing import Any

from serving import BINARY

SHAPE = Path(__file__).parent / "shapes/qwen3-0.6b"
COLOURS = {"none": "#146c79", "int8": "#c8781e", "int4": "#8a4fb0"}
LEFT, RIGHT, TOP, BOTTOM = 60, 620, 20, 320
ACROSS, UP = (0.5, 4096), (25, 3200)  # Operations a byte, and billions of them a second.


def place(intensity: float, rate: float) -> tuple[int, int]:
    def share(value: float, ends: tuple[float, float]) -> float:
        return math.log(value / ends[0]) / math.log(ends[1] / ends[0])

    x = LEFT + (RIGHT - LEFT) * share(intensity, ACROSS)
    return round(x), round(BOTTOM - (BOTTOM - TOP) * share(rate, UP))


def text(x: float, y: float, words: object, anchor: str = "middle", colour: str = "#444") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def axes() -> list[str]:
    parts = [text((LEFT + RIGHT) / 2, BOTTOM + 36, "Operations for each byte read")]
    parts.append(text(LEFT, TOP - 6, "Billions of operations a second", "start"))
    for intensity in (1, 4, 16, 64, 256, 1024):
        x = place(intensity, 1)[0]
        parts += [f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#eee"/>', text(x, BOTTOM + 16, intensity)]
    for rate in (50, 100, 200, 400, 800, 1600):
        y = place(1, rate)[1]
        parts += [
            f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#eee"/>',
            text(LEFT - 6, y + 4, rate, "end"),
        ]
    return parts


def label_of(result: dict[str, Any]) -> str:
    name = "P" if result["phase"] == "prefill" else str(result["sequences"])
    return name + ("d" if result["depth"] else "")


def chart(reports: dict[str, Any]) -> str:
    parts = axes()
    bandwidth = statistics.median(each["machine"]["bytes_per_second"] for each in reports.values())
    for line, (name, report) in enumerate(reports.items()):
        colour, peak = COLOURS[name], report["machine"]["flops"]
        corners = [
            (UP[0] * 1e9 / bandwidth, UP[0] * 1e9),
            (peak / bandwidth, peak),
            (ACROSS[1], peak),
        ]
        roof = " ".join("{},{}".format(*place(x, y / 1e9)) for x, y in corners)
        parts.append(f'<polyline points="{roof}" fill="none" stroke="{colour}"/>')
        parts.append(text(RIGHT, 250 + 16 * line, name.replace("none", "BF16"), "end", colour))
        for result in report["results"]:
            rate = result["tokens_per_second"]["median"] * result["flops_per_token"] / 1e9
            x, y = place(result["flops_per_token"] / result["bytes_per_token"], rate)
            parts.append(f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>')
            parts.append(text(x + 4, y + 12, label_of(result), "start", colour))
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 365" font-size="12"'
    paper = '<rect width="640" height="365" fill="#fff"/>'
    return "\n".join([f'{head} font-family="sans-serif">', paper, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="an SVG file")
    parser.add_argument("--shape", type=Path, default=SHAPE, help="a folder with a config.json")
    arguments = parser.parse_args()
    reports = {}
    for name in COLOURS:
        command = [str(BINARY), "bench", str(arguments.shape), "--load-format", "dummy", "--json"]
        reports[name] = json.loads(
            subprocess.check_output([*command, "-q", name, "--repeats", "5"])
        )
        shares = (
            f"{label_of(each)} {each['share_of_limit']:.0%}" for each in reports[name]["results"]
        )
        print(name, *shares, sep=" | ", flush=True)
    arguments.output.write_text(chart(reports))


if __name__ == "__main__":
    main()
