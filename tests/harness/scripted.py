"""A model that recites whichever of its scripts the prompt asks for, under any chat template."""

import importlib.metadata
import random
import re
import zlib

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def published_template(name):
    """A real model's chat template, as the `trl` package ships it."""
    path = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return path.read_text(encoding="utf-8")


def cue(script):
    """The token that makes the model recite this script, wherever it is in the prompt."""
    return f"<say {zlib.crc32(script.encode())}>"


def asking_for(script):
    return [{"role": "user", "content": cue(script)}]


def cut(text, taken, rng):
    """Pieces that no other place uses. They end anywhere, even inside a marker or a character."""
    alphabet = bytes_to_unicode()
    spelled = "".join(alphabet[byte] for byte in text.encode())
    for longest in range(6, 200):
        pieces, rest = [], spelled
        while rest:
            size = rng.randint(2, longest)
            pieces.append(rest[:size])
            rest = rest[size:]
        if len(set(pieces) - taken) == len(pieces):
            taken.update(pieces)
            return pieces
    raise ValueError(f"cannot cut {text!r}")


def scripted_tokenizer(scripts, cues, template, special):
    """The tokenizer, and each script's tokens. It has no merges, so no prompt holds a piece."""
    alphabet = sorted(bytes_to_unicode().values())
    taken, rng = set(alphabet), random.Random(0)
    chains = []
    for script in scripts:
        parts = re.split(f"({'|'.join(map(re.escape, [*CONTROL, *special]))})", script)
        cuts = [[part] if part in special else cut(part, taken, rng) for part in parts]
        chains.append(sum(cuts, []))
    names = [*CONTROL, *sorted(taken)]
    vocabulary = {name: number for number, name in enumerate(names)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*CONTROL, *special])
    backend.add_tokens(cues)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=CONTROL[0], eos_token=CONTROL[2], chat_template=template
    )
    return tokenizer, chains


@torch.no_grad()
def save_scripted(folder, scripts, template, special=()):
    """A `special` token may occur only once in all the scripts.

    Embeddings are one-hot, and the head maps each token of a script to the next. Attention is
    uniform and copies only the cues, so a cue leaves a faint trace at every later place. That
    decides only after a token that has no successor, as at the end of the prompt.
    """
    scripts = list(dict.fromkeys(scripts))
    model, tokenizer = reciter(scripts, list(map(cue, scripts)), template, special)
    return save(folder, model, tokenizer)


@torch.no_grad()
def save_dialogue(folder, replies, template):
    """`replies` maps phrases to scripts. Of the phrases in a prompt, the one listed last wins.

    Attention goes wholly to that phrase, so the prompt may be long. Its keys lie in a pair of
    dimensions that RoPE all but leaves alone.
    """
    width = 2 * len(replies) + 2
    shape = {"head_dim": width, "max_position_embeddings": 2**16, "rope_theta": 1e20}
    model, tokenizer = reciter(list(replies.values()), list(replies), template, (), **shape)
    attention, unit = model.model.layers[0].self_attn, len(tokenizer) ** -0.5
    attention.q_proj.weight[-1] = unit * width**0.5
    for rank, token in enumerate(tokenizer.convert_tokens_to_ids(list(replies)), 1):
        attention.k_proj.weight[-1, token] = unit * 20 * rank
    attention.o_proj.weight /= 4  # A token's own successor must still come first.
    return save(folder, model, tokenizer)


def reciter(scripts, cues, template, special, **shape):
    tokenizer, chains = scripted_tokenizer(scripts, cues, published_template(template), special)
    size = len(tokenizer)
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=1,
        num_hidden_layers=1,
        num_attention_heads=1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        **{"head_dim": 2 * len(scripts), "max_position_embeddings": 4096, **shape},
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.fill_(1 if parameter.dim() == 1 else 0)
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    attention = model.model.layers[0].self_attn
    for lane, (first, chain) in enumerate(zip(cues, chains, strict=True)):
        tokens = tokenizer.convert_tokens_to_ids([first, *chain, tokenizer.eos_token])
        attention.v_proj.weight[lane, tokens[0]] = size**-0.5  # It undoes the norm.
        attention.o_proj.weight[tokens[0], lane] = 1
        model.lm_head.weight[tokens[1:], tokens[:-1]] = 1e4  # Certain at any temperature.
    return model, tokenizer


def save(folder, model, tokenizer):
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
