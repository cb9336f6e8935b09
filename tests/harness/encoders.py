"""Tiny encoders, and what transformers and sentence-transformers' recipe make of a text."""

import json
import string
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from harness.checkpoints import randomize

ENCODERS = ["bert", "distilbert", "modernbert", "roberta", "xlm-roberta"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

WIDTH, POSITIONS = 84, 300  # The size of a head must be even.
FLOAT32 = 2e-5  # As a share of a vector's length. The two GELUs differ by more.
SIXTEEN_BITS = 0.02
TEXTS = ["The quick brown Fox.", "", "é", "what is the answer? 你好 🙂 " * 9, "a <pad> dog [PAD] b"]

SHAPE = {"vocab_size": 331, "max_position_embeddings": POSITIONS}
BERT = {
    "hidden_size": WIDTH,
    "intermediate_size": 149,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "layer_norm_eps": 1e-2,
}
SHAPES = {
    "bert": BERT,
    "distilbert": {"dim": WIDTH, "hidden_dim": 149, "n_layers": 3, "n_heads": 6},
    "modernbert": BERT
    | {"norm_eps": 1e-2, "local_attention": 22, "global_attn_every_n_layers": 2}
    | dict.fromkeys([f"{name}_token_id" for name in ("pad", "bos", "eos", "cls", "sep")], 1),
    "roberta": BERT | {"type_vocab_size": 1},
    "xlm-roberta": BERT | {"type_vocab_size": 1},
}
WORDS = ["the", "dog", "fox", "what", "is", "answer", "quick"]
LETTERS = string.ascii_letters + string.digits + string.punctuation + "你"


def numbered(tokens):
    return {token: id for id, token in enumerate(tokens)}


def encoder_tokenizer(family):
    """Of the kind that the family's published models have."""
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if family in ("modernbert", "roberta"):
        tokens = [*special, *sorted(pre.ByteLevel.alphabet()), "he", "the"]
        tokenizer = Tokenizer(models.BPE(numbered(tokens), [("h", "e"), ("t", "he")]))
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        tokenizer.decoder = decoders.ByteLevel()
    elif family == "xlm-roberta":
        tokens = [*special, "▁", *LETTERS, *("▁" + word for word in WORDS)]
        tokenizer = Tokenizer(models.Unigram([(token, -3.0) for token in tokens], 3))
        tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
        )
        tokenizer.decoder = decoders.Metaspace()
    else:
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens = [*special, *LETTERS, *("##" + letter for letter in LETTERS), *WORDS]
        tokenizer = Tokenizer(models.WordPiece(numbered(tokens)))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
        )
        tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    return tokenizer


def save_encoder(folder, family="bert", kind=transformers.AutoModel, **config):
    settings = transformers.AutoConfig.for_model(family, **SHAPE | SHAPES[family] | config)
    randomize(kind.from_config(settings, dtype=torch.float32)).save_pretrained(folder)
    encoder_tokenizer(family).save(str(folder / "tokenizer.json"))
    return folder


def save_classifier(folder, family="bert", **config):
    return save_encoder(folder, family, transformers.AutoModelForSequenceClassification, **config)


def write_json(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def add_modules(folder, mode="mean_tokens", dense=(), normalize=True):
    """`dense` has (inputs, outputs, bias, activation). Returns what follows the pooling."""
    names = ["Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize]
    paths = {"": "Transformer"} | {f"{i + 1}_{name}": name for i, name in enumerate(names)}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (path, name) in enumerate(paths.items())
    ]
    modes = {f"pooling_mode_{name}": name == mode for name in ("cls_token", "mean_tokens", mode)}
    pooling = {"word_embedding_dimension": WIDTH, **modes}
    write_json(folder, {"modules.json": modules, "1_Pooling/config.json": pooling})
    layers = torch.nn.Sequential()
    for index, (inputs, outputs, bias, activation) in enumerate(dense, 2):
        linear = randomize(torch.nn.Linear(inputs, outputs, bias), index)
        config = {"in_features": inputs, "out_features": outputs, "bias": bias}
        config["activation_function"] = f"{activation.__module__}.{activation.__name__}"
        write_json(folder, {f"{index}_Dense/config.json": config})
        tensors = linear.state_dict(prefix="linear.")
        safetensors.torch.save_file(tensors, folder / f"{index}_Dense/model.safetensors")
        layers.extend([linear, activation()])
    return layers.requires_grad_(False)


class Reference:
    """transformers in float32, on one text or pair at a time."""

    def __init__(self, model, kind=transformers.AutoModel):
        self.model = kind.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
        self.tokenizer = (
            Tokenizer.from_file(str(model / "tokenizer.json"))
            if isinstance(model, Path)
            else transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
        )
        self.tokenizer.no_padding()

    def run(self, text, length=2**20):
        self.tokenizer.enable_truncation(length)
        (encoding,) = self.tokenizer.encode_batch([text])
        inputs = {"input_ids": torch.tensor([encoding.ids])}
        if hasattr(self.model.config, "type_vocab_size"):
            inputs["token_type_ids"] = torch.tensor([encoding.type_ids])
        return self.model(**inputs)

    def states(self, texts, **options):
        return [self.run(text, **options).last_hidden_state[0] for text in texts]

    def embeddings(self, texts, **options):
        """The usual recipe: the mean, normalized."""
        return [unit(states.mean(0)) for states in self.states(texts, **options)]

    def logits(self, texts, **options):
        return torch.cat([self.run(text, **options).logits for text in texts])


def classifier_reference(model):
    return Reference(model, transformers.AutoModelForSequenceClassification)


def unit(vector):
    return vector / np.linalg.norm(vector)


def assert_close(ours, theirs, tolerance=FLOAT32):
    """The tolerance is a share of each vector's length."""
    for one, other in zip(ours, theirs, strict=True):
        error = np.linalg.norm(np.asarray(one) - np.asarray(other)) / np.linalg.norm(other)
        assert error < tolerance


def embed(server, texts, **fields):
    reply = server.call("/v1/embeddings", input=texts, **fields)
    return [entry["embedding"] for entry in reply["data"]]


def classify(server, texts, **fields):
    return [entry["probs"] for entry in server.call("/classify", input=texts, **fields)["data"]]


def score(server, queries, documents, **fields):
    reply = server.call("/score", queries=queries, documents=documents, **fields)
    return [entry["score"] for entry in reply["data"]]


def rejection(server, path, **body):
    """The message of the 400 that the server must answer with."""
    response = server.post(path, body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]
