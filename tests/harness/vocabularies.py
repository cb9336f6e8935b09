"""Small tokenizers, trained by the `tokenizers` library and set up as published models' are."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from harness.checkpoints import CORPUS

AWKWARD = [
    "",
    " ",
    "  leading, trailing  ",
    "I'm sure THEY'LL say it'S 'twas, isn't it'ſ",
    "1 12 123 1234 1234567 3.14 ٣٤٥ ½ Ⅻ x²",
    "a\r\nb\n\n\nc \n \t\rd\x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000 e",
    "def f(x):\n    return {x: [1, 2]}  # ...\n\n",
    "\x00\x7f\ufeff\ufffd\uffff\U0010ffff",
    "e\u0301 é a\u0323\u0307 a\u0307\u0323 \u0301 \u212b ﬁ \u0958 \u1112\u1161\u11ab 한",
    "नमस्ते สวัสดี مَرْحَبًا 你好，世界",
    "👩\u200d👩\u200d👧 🇳🇴 ✌\ufe0f🏽",
    "▁ ▁▁a Ġ Ċ <0x41>",
    "<s>a</s> <s> b<s><s>\n</s><s</s <think>c",
]

EVERY = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
# Planes 4 to 13 are empty, and 15 and 16 are private. Slower checks take a sample of them.
SAMPLED = [
    character
    for character in EVERY
    if ord(character) >> 16 < 4 or 0xE0000 <= ord(character) < 0xE1000 or ord(character) % 251 == 0
]


def words_pattern(letters=r"\p{L}", digits=r"\p{N}", not_punctuation=r"\p{L}"):
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|{digits}"
        rf"| ?[^\s{not_punctuation}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


QWEN2_WORDS = words_pattern()
QWEN3_5_WORDS = words_pattern(letters=r"[\p{L}\p{M}]", not_punctuation=r"\p{L}\p{M}")
LLAMA3_WORDS = words_pattern(digits=r"\p{N}{1,3}")
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
BOS = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def spelling(*merges, **stages):
    """A token for each byte, and for each of the merges."""
    tokens = sorted(pre.ByteLevel.alphabet()) + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, list(merges)))
    for name, stage in {"pre_tokenizer": BYTES, "decoder": decoders.ByteLevel(), **stages}.items():
        setattr(tokenizer, name, stage)
    return tokenizer


def edited(tokenizer, edit):
    file = json.loads(tokenizer.to_str())
    edit(file)
    return Tokenizer.from_str(json.dumps(file))


def trained(model, alphabet=(), **stages):
    """Training ignores the words, so that merges across a wrong boundary are there to be made."""
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = BYTES if alphabet else pre.Metaspace(split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=list(alphabet),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS + AWKWARD[: None if alphabet else 7], trainer)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    return tokenizer


def byte_level(*splits, **stages):
    stages = {"pre_tokenizer": pre.Sequence([*splits, BYTES]), **stages}
    tokenizer = trained(
        models.BPE(), pre.ByteLevel.alphabet(), decoder=decoders.ByteLevel(), **stages
    )
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def isolate(pattern):
    return pre.Split(Regex(pattern), "isolated")


def qwen(pattern=QWEN2_WORDS):
    stages = {"normalizer": normalizers.NFC(), "post_processor": processors.ByteLevel()}
    return byte_level(isolate(pattern), **stages)


def llama3():
    def add_words_that_no_merge_makes(file):
        file["added_tokens"].pop()
        vocabulary = file["model"]["vocab"]
        for word in ["Ġtrailing", "Ġleading"]:
            vocabulary[word] = len(vocabulary)
        file["model"]["ignore_merges"] = True

    bos = processors.Sequence([processors.ByteLevel(), BOS])
    tokenizer = byte_level(isolate(LLAMA3_WORDS), post_processor=bos)
    return edited(tokenizer, add_words_that_no_merge_makes)


def llama2(**stages):
    def add_bytes(file):
        vocabulary = file["model"]["vocab"]
        for byte in range(256):
            vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)

    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    model = models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    return edited(trained(model, decoder=decoder, post_processor=BOS, **stages), add_bytes)


def llama2_legacy():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return llama2(normalizer=normalizers.Sequence(steps), pre_tokenizer=None)


FAMILIES = {
    "qwen2": qwen,
    "qwen3.5": lambda: qwen(QWEN3_5_WORDS),
    "llama3": llama3,
    "llama2-legacy": llama2_legacy,
    "llama2": lambda: llama2(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
}
