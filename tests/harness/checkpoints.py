"""Tiny checkpoints, saved by transformers, in which a wrong detail changes the logits."""

import copy
import functools

import tokenizers
import torch
import transformers

from harness.families import FAMILIES, WRAPPERS

# No size is a multiple of a vector, and the MLP is wider than one panel.
SHAPE = {
    "vocab_size": 331,
    "hidden_size": 78,
    "intermediate_size": 149,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-2,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": None,
}
TOWER = {
    "depth": 1,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 9,
}

# Stored tensors that are no parameters, by the ends of their names: a mean and a spread.
BUFFERS = {
    "e_score_correction_bias": (0, 0.1),
    "layer_scalar": (0.8, 0.1),
    "std_bias": (0, 2),
    "std_scale": (0.3, 0.1),
    "put_min": (-1.5, 0.2),
    "put_max": (1.5, 0.2),
}

# transformers has this class, and reaches it only through the wrapper's.
transformers.AutoModelForCausalLM._model_mapping._extra_content[transformers.Mistral4Config] = (
    transformers.Mistral4ForCausalLM
)

# transformers' usual product for experts takes only sizes that are whole vectors.
ANY_SIZE = {"experts_implementation": "eager"}

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

CORPUS = [
    "The quick brown fox jumps over the lazy dog, and the dog does not mind.",
    "Question: what is the answer? Answer: it depends on the question.",
    "user assistant system 12345 naïve café 你好 🙂",
]


@functools.cache
def tiny_tokenizer():
    """A byte-level BPE of 320 tokens. Id 2 is <|im_end|>, the end of a sequence."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML
    )


def with_one_vocabulary(keys):
    """Gemma 4's second embedding has a size of its own."""
    if "hidden_size_per_layer_input" not in keys:
        return keys
    return keys | {"vocab_size_per_layer_input": keys["vocab_size"]}


def tiny_config(family, **config):
    """A wrapper takes `tie_word_embeddings`, and its language model the other keys."""
    if family not in WRAPPERS:
        shape = copy.deepcopy(SHAPE | FAMILIES[family].shape | config)
        return transformers.AutoConfig.for_model(family, **with_one_vocabulary(shape))
    tied = config.pop("tie_word_embeddings", False)
    text = tiny_config(WRAPPERS[family], **config)
    tower = TOWER | {"out_hidden_size": text.hidden_size}
    return transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, tie_word_embeddings=tied
    )


def model_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load_model(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    return model_class(config).from_pretrained(folder, dtype=dtype, **ANY_SIZE)


def skeleton(config):
    with torch.device("meta"):
        return model_class(config).from_config(config)


def tiny_model(family, seed=0, **config):
    settings = tiny_config(family, **config)
    model = model_class(settings).from_config(settings, dtype=torch.float32, **ANY_SIZE)
    return randomize(model, seed)


def randomize(model, seed=0):
    """Matrices of unit gain, uneven norm weights and biases that are not zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("bias"):
                parameter.copy_(noise / 2)
            elif name.endswith("A_log"):  # Slow enough for a state to last tens of tokens.
                parameter.copy_(noise - 3)
            elif (
                parameter.dim() == 1
            ):  # transformers starts each at the value that gives a gain of 1.
                parameter.add_(noise / 3)
            elif "patch_embed" in name:
                parameter.copy_(noise / parameter[0].numel() ** 0.5)
            else:
                parameter.copy_(noise / parameter.shape[-1] ** 0.5)
        # Gemma 4 leaves the size of its scores, and of its router's logits, to learned gains.
        for module in model.modules():
            if hasattr(module, "per_expert_scale"):
                module.scale *= len(module.scale) ** 0.5
            if hasattr(module, "q_norm") and getattr(module, "scaling", None) == 1:
                module.q_norm.weight /= module.head_dim**0.5
        for name, buffer in model.named_buffers():
            for ending, (mean, spread) in BUFFERS.items():
                if name.endswith(ending):
                    buffer.copy_(mean + spread * torch.randn(buffer.shape, generator=generator))
    return model.eval()


def save_checkpoint(folder, family="qwen3", dtype=torch.bfloat16, max_shard_size="1GB", **config):
    tiny_model(family, **config).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
