"""Makes a random model say chosen things, and tells what transformers expects of it."""

import json
import shutil

import torch
import transformers

from harness.checkpoints import load_model, tiny_tokenizer

EOS = 2


def encode(text):
    return tiny_tokenizer().encode(text, add_special_tokens=False)


def spell(*pieces):
    """Request fields under which the reply is these texts and token ids, in order.

    The biases fall in steps far wider than the logits' spread, and the penalty retires each token
    once it is used. So the tokens must differ from each other and from those of the prompt.
    """
    tokens = []
    for piece in pieces:
        tokens += encode(piece) if isinstance(piece, str) else [piece]
    assert len(set(tokens)) == len(tokens) < 10
    return {
        "logit_bias": {str(token): 100 - 10 * place for place, token in enumerate(tokens)},
        "repetition_penalty": 1e6,
        "temperature": 0,
        "max_tokens": len(tokens),
    }


def load_reference(checkpoint):
    return load_model(checkpoint)


@torch.no_grad()
def logits_of(model, tokens):
    """Row i predicts what follows token i."""
    return model(torch.tensor([tokens])).logits[0]


def variant(checkpoint, folder, files):
    """A copy of a checkpoint with these files: a text, an object for JSON, or None to remove."""
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    for name, content in files.items():
        if content is None:
            (folder / name).unlink()
        else:
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def save_endless_model(folder):
    """A config for `--load-format dummy` whose context takes hours to fill, in a small cache."""
    transformers.Qwen3Config(
        vocab_size=320,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=64,
        num_key_value_heads=1,
        head_dim=32,
        max_position_embeddings=2**20,
    ).save_pretrained(folder)
    return folder
