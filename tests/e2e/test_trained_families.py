"""Trained models of other families, fetched by name, do their jobs as transformers does."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from harness.encoders import Reference
from harness.program import Server
from harness.vision import user

pytestmark = pytest.mark.usefixtures("hub")

GREEDY = {"temperature": 0, "return_token_ids": True}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def generated(model, inputs, count):
    with torch.no_grad():
        tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return tokens[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.long),
    ],
)
def test_a_greedy_completion_is_transformers_token_for_token(name):
    prompt = "The keeper climbed 214 steps, and then she"
    with Server(name, "--dtype", "float32") as server:
        (ours,) = server.call("/v1/completions", prompt=prompt, max_tokens=20, **GREEDY)["choices"]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert ours["token_ids"] == generated(model, inputs, 20)


@pytest.mark.parametrize("edge", [512, pytest.param(1024, marks=pytest.mark.long)])
def test_smolvlm_describes_a_picture(edge):
    picture = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(picture).ellipse((110, 60, 290, 240), "red")
    question, size = "Describe the image in one sentence.", {"longest_edge": edge}
    with Server(SMOLVLM, "--dtype", "float32") as server:
        fields = {"max_tokens": 16, "mm_processor_kwargs": {"size": size}, **GREEDY}
        reply = server.call("/v1/chat/completions", messages=[user(picture, question)], **fields)
    (ours,) = reply["choices"]
    assert all(word in ours["message"]["content"].lower() for word in ("red", "circle"))

    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    parts = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[picture], size=size, return_tensors="pt")
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    assert ours["token_ids"] == generated(model, inputs, 16)


@pytest.mark.long
def test_bert_finds_names():
    name, text = "dslim/bert-base-NER", "Ada Lovelace lived in London."
    with Server(name) as server:
        (ours,) = server.call("/pooling", input=text)["data"]
    reference = Reference(name, transformers.AutoModelForTokenClassification)
    np.testing.assert_allclose(ours["data"], reference.logits([text])[0].softmax(-1), 0, 1e-4)
    assert reference.model.config.id2label[np.argmax(ours["data"][-3])] == "B-LOC"
