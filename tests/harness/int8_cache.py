"""Attention for transformers that rounds as `--kv-cache-dtype int8` is documented to."""

import functools

import torch
import transformers
from transformers.masking_utils import AttentionMaskInterface, eager_mask

RUN = 64
NAME = "int8_cache"


@functools.cache
def _rotation():
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 6)
    signs = torch.tensor([(-1) ** (i & i >> 3 & 7).bit_count() for i in range(RUN)])
    return signs[:, None] * hadamard / 8


def _in_runs(x):
    return torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % RUN)).unflatten(-1, (-1, RUN))


def _rounded(x, gain, limits_pairs=False):
    """The rounded numbers, and their step."""
    largest = x.abs().amax(-1, keepdim=True)
    if limits_pairs:
        largest = largest.maximum((x[..., ::2] + x[..., 1::2]).abs().amax(-1, keepdim=True))
    step = largest.clamp(min=1e-30) / 127
    return torch.lerp(x, (x / step).round() * step, gain), step


def use_int8_cache(model, gain=1):
    """`gain` multiplies each rounding error."""

    def head(x, limits_pairs=False):
        return _rounded((_in_runs(x) @ _rotation()).flatten(-2), gain, limits_pairs)

    def attend(_, queries, keys, values, mask, scaling=None, s_aux=None, **__):
        group, size = queries.shape[1] // keys.shape[1], values.shape[-1]
        keys, _ = head(keys.repeat_interleave(group, 1))
        values, steps = head(values.repeat_interleave(group, 1))
        scale = scaling or queries.shape[-1] ** -0.5
        scores = head(queries.float() * scale, limits_pairs=True)[0] @ keys.mT + mask
        total = scores.logsumexp(-1, keepdim=True)
        if s_aux is not None:
            total = total.logaddexp(s_aux.float()[:, None, None])
        weights, _ = _rounded(_in_runs((scores - total).exp() * steps.mT), gain, limits_pairs=True)
        out = weights.flatten(-2)[..., : scores.shape[-1]] / steps.mT @ values
        out = (_in_runs(out) @ _rotation().T).flatten(-2)[..., :size]
        return out.transpose(1, 2).to(queries.dtype).contiguous(), None

    transformers.AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, eager_mask)
    model.set_attn_implementation(NAME)
    assert model.config._attn_implementation == NAME
