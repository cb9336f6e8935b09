"""Has transformers round activations and the cache, to learn how much error that explains."""

import dataclasses
import re
from pathlib import Path
from unittest import mock

import torch
import transformers

from harness.adapters import adapted
from harness.checkpoints import load_model, skeleton
from harness.int8_cache import use_int8_cache
from harness.logits import (
    FLOAT32_TOLERANCE,
    errors,
    random_prompt,
    serve,
    traces,
    transformers_logits,
)
from harness.mixtures import ROUTER
from harness.quantizers.layers import stored_tensors

CACHE_TYPES = {
    "auto": None,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


@dataclasses.dataclass
class Rounding:
    dtype: str = "float32"
    layers: tuple = ()  # The linear layers whose inputs become integers of `bits` bits.
    bits: int = 8
    cache: str = "auto"
    scales: dict = dataclasses.field(default_factory=dict)  # Of keys and of values, by layer.
    adapter: Path | None = None
    run: int = 32  # Activations that share a scale.

    def logits(self, folder, tokens, gain=1):
        """The logits that follow each token but the last. `gain` multiplies each rounding error."""
        dtype = getattr(torch, self.dtype)
        model = load_model(folder, dtype)

        def moved(exact, rounded):
            return torch.lerp(exact.float(), rounded, gain).to(dtype)

        def as_input(values):
            return moved(values, _as_integers(values.float(), self.bits, self.run))

        def product(values, weight, linear=torch.nn.functional.linear):
            return linear(as_input(values), weight)

        def transposed_product(values, weight):  # As gpt-oss's experts have it.
            return torch.matmul(as_input(values), weight)

        for name in self.layers:
            layer = model.get_submodule(name)
            if name.endswith(".experts"):  # One module makes all their products.
                layer.forward = mock.patch("torch.nn.functional.linear", product)(layer.forward)
                layer.forward = mock.patch("torch.Tensor.__matmul__", transposed_product)(
                    layer.forward
                )
            else:
                layer.register_forward_pre_hook(lambda _, inputs: as_input(inputs[0]))

        if self.cache == "int8":
            use_int8_cache(model, gain)
        if self.adapter:  # After the hooks, so that it sees its inputs before they are rounded.
            model = adapted(model, self.adapter)

        cache = transformers.DynamicCache(config=model.config)
        store = cache.update

        def store_rounded(keys, values, layer, *more, **options):
            keys, values = (
                moved(states, _as_floats(states.float() / scale, self.cache) * scale)
                for states, scale in zip(
                    [keys, values], self.scales.get(layer, [1, 1]), strict=True
                )
            )
            return store(keys, values, layer, *more, **options)

        if CACHE_TYPES.get(self.cache):
            cache.update = store_rounded
        with torch.no_grad():
            output = model(torch.tensor([tokens[:-1]]), cache=cache)
        return output.logits[0].double().numpy()

    def errors(self, folder, tokens, gain):
        """Tokens keep their experts, since one that changed them would excuse any error."""
        routes = []

        def record(scores, k, dim, topk=torch.topk, **_):
            routes.append(topk(scores, k, dim).indices)
            return scores.gather(dim, routes[-1]), routes[-1]

        def replay(scores, k, dim, **_):
            return scores.gather(dim, routes[0]), routes.pop(0)

        with mock.patch("torch.topk", record):
            exact = Rounding(adapter=self.adapter).logits(folder, tokens)
        with mock.patch("torch.topk", replay):
            return errors(self.logits(folder, tokens, gain), exact)


def _as_integers(values, bits, length):
    runs = values.split(length, dim=-1)
    steps = (run.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1) for run in runs)
    return torch.cat([(run / s).round() * s for run, s in zip(runs, steps, strict=True)], dim=-1)


def _as_floats(values, cache):
    limit = torch.finfo(CACHE_TYPES[cache]).max
    return values.clamp(-limit, limit).to(CACHE_TYPES[cache]).float()


def linear_names(folder):
    return tuple(
        name
        for name, module in skeleton(
            transformers.AutoConfig.from_pretrained(folder)
        ).named_modules()
        if isinstance(module, torch.nn.Linear | transformers.Conv1D)
        or name.endswith((ROUTER, ".experts"))
    )


def integer_layers(twins):
    """The layers whose weights are integers or FP4. Only their inputs may be rounded."""
    tensors = stored_tensors(twins.quantized)
    owners = {
        re.sub(r"(?<=experts)\..*", "", name.rpartition(".")[0].replace("block_sparse_moe", "mlp"))
        for name, one in tensors.items()
        if not one.is_floating_point()
    }
    return tuple(name for name in linear_names(twins.plain) if name in owners)


def assert_explained(actual, exact, folder, rounding):
    """Holds a trace to `exact` as transformers holds itself when it rounds to one bit fewer.

    At the same width the two errors would be draws from one distribution, and either could win.
    """
    ours = errors(actual.rows, exact)
    if rounding == Rounding(bits=rounding.bits, adapter=rounding.adapter, run=rounding.run):
        assert ours.max() <= FLOAT32_TOLERANCE
        return
    theirs = rounding.errors(folder, actual.tokens, gain=2)
    print(
        f"worst error {ours.max():.2e} against {theirs.max():.2e}, "
        f"mean {ours.mean():.2e} against {theirs.mean():.2e}"
    )
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


def assert_rounds_as(folder, plain, rounding, shortest=12):
    """A key that lies halfway between two codes may go either way, and move all that follows.

    That befalls some sequences, whereas a fault would show in every one. So the best must agree
    as float32 does, and the rest must be nearer than an unrounded cache is.
    """
    prompts = [random_prompt(shortest + more) for more in range(4)]
    with serve(folder, "--dtype", "float32", "--kv-cache-dtype", rounding.cache) as server:
        actual = traces(server, prompts, new_tokens=6)
    worst = []
    for one in actual:
        ours = errors(one.rows, rounding.logits(plain, one.tokens))
        assert ours.mean() < errors(one.rows, transformers_logits(plain, one.tokens)).mean()
        worst.append(ours.max())
    assert min(worst) <= FLOAT32_TOLERANCE
