"""The server's metrics, as objects."""

import re
from dataclasses import dataclass, field

SAMPLE = re.compile(r"([\w:]+)\{(.*)\} (\S+)")
LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int = 0
    sum: float = 0
    buckets: dict[str, int] = field(default_factory=dict)


def parse(text: str) -> list[Metric]:
    """Reads Prometheus' text format, in which a family's samples follow its type."""
    metrics: list[Metric] = []
    family = kind = ""
    for line in text.split("\n"):
        if line.startswith("# TYPE "):
            family, kind = line.split()[2:]
        if not (sample := SAMPLE.fullmatch(line)):
            continue
        labels = {name: _unescaped(value) for name, value in LABEL.findall(sample[2])}
        value, last = float(sample[3]), metrics[-1] if metrics else None
        if kind == "counter":
            metrics.append(Counter(family.removesuffix("_total"), labels, int(value)))
        elif kind == "gauge":
            metrics.append(Gauge(family, labels, value))
        elif sample[1] == f"{family}_count":
            metrics.append(Histogram(family, labels, count=int(value)))
        elif isinstance(last, Histogram) and "le" in labels:
            last.buckets[labels["le"]] = int(value)
        elif isinstance(last, Histogram):
            last.sum = value
    return metrics


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], text)
