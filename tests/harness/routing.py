"""Lets a mixture that chooses its top experts be compared in few bits.

Rounding can turn a near-tie between experts either way, which no tolerance would cover. So the
routers are fitted to the tokens under test, until none of those has a near-tie.
"""

import torch
from torch.nn.functional import normalize

from harness.adapters import adapted
from harness.checkpoints import load_model
from harness.editing import editing_tensors
from harness.mixtures import ROUTER
from harness.quantizers.layers import WEIGHTS

REPLY = 7  # The only token of a reply, since the routers must be fitted before it is made.
STEPS = 80
LENGTH = 0.5  # Of a row. It leaves the other experts a share, so that one too many would show.


def widen_margins(served, plain, adapter, prompt, new_tokens):
    """Rewrites the routers in both folders. Returns the fields of a request that they suit."""
    model = load_model(plain)
    routers = {name: one for name, one in model.named_modules() if name.endswith(ROUTER)}
    for router in routers.values():  # In one pass, since each changes what the next one sees.
        router.register_forward_pre_hook(_fit)
    with torch.no_grad():
        tokens = torch.tensor([prompt + [REPLY] * (new_tokens - 1)])
        (adapted(model, adapter) if adapter else model)(tokens)
    for folder in {served, plain}:
        with editing_tensors(folder / WEIGHTS) as tensors:
            for name, router in routers.items():
                tensors[f"{name}.weight"].copy_(router.weight.detach())
    return {"new_tokens": new_tokens, "logit_bias": {REPLY: 100}}


def _fit(router, inputs):
    """Margins are widest if all tokens go one way, so it takes the least balance that will do."""
    k = router.top_k
    for balance in (3, 6, 12):
        rows = _parting_rows(router, inputs[0], balance)
        if len((inputs[0] @ rows.T).topk(k).indices.sort().values.unique(dim=0)) > k:
            router.weight.copy_(rows)
            return
    raise AssertionError("too few different routes to test routing")


def _parting_rows(router, hidden, balance):
    """Turns the router's rows to part each token's chosen experts from the rest."""
    rows = router.weight.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([rows], lr=0.2 * rows.std().item())
    with torch.enable_grad():
        for _ in range(STEPS):
            logits = hidden @ normalize(rows).T
            chosen, others = logits.sort(descending=True).values.tensor_split([router.top_k], dim=1)
            closeness = (4 * (others[:, None] - chosen[..., None])).flatten().logsumexp(0)
            optimizer.zero_grad()
            (closeness + balance * logits.mean(0).var()).backward()
            optimizer.step()
    return (LENGTH * normalize(rows)).bfloat16().half().float()  # Exact in any stored type.
