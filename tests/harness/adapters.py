"""LoRA adapters, saved by peft, in which a wrong detail changes the logits."""

import warnings
from unittest import mock

import peft
import torch
import transformers

from harness.checkpoints import ANY_SIZE

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
PICKLE = "adapter_model.bin"
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ENDS = ["embed_tokens", "lm_head"]
UPDATING = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1}

# peft will not work beside gptqmodel without optimum. No model here needs either, and it asks once.
with mock.patch("importlib.util.find_spec", return_value=None):
    peft.import_utils.is_gptqmodel_available()


def base_model(folder, kind=None):
    """`kind` is the class that loads it, if not the one for text alone."""
    kind = kind or transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, **ANY_SIZE)


def save_adapter(
    folder, base, seed=0, dtype=torch.float32, pickled=False, strength=0.3, kind=None, **config
):
    """Everything that training could change is changed. `config` is for peft.LoraConfig."""
    settings = {"r": 5, "lora_alpha": 7, "target_modules": PROJECTIONS, "task_type": "CAUSAL_LM"}
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(base_model(base, kind), peft.LoraConfig(**settings | config))
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            noise = torch.randn(parameter.shape, generator=generator)
            if "lora_A" in name or "lora_embedding_A" in name:
                parameter.copy_(noise / parameter.shape[1] ** 0.5)
            elif "lora_B" in name or "lora_embedding_B" in name:
                parameter.copy_(noise * strength / parameter.shape[-1] ** 0.5)
            elif "magnitude" in name:
                parameter.mul_(1 + noise * strength / 2)
            else:
                parameter.add_(noise * strength * parameter.std())
        model.to(dtype).save_pretrained(folder, safe_serialization=not pickled)
    return folder


def adapted(model, adapter):
    """The adapter takes the model's type, as it does in the program."""
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, adapter, autocast_adapter_dtype=False).eval()


def peft_logits(base, adapter, tokens, kind=None):
    """The logits that follow each token but the last."""
    with torch.no_grad():
        return (
            adapted(base_model(base, kind), adapter)(torch.tensor([tokens[:-1]]))
            .logits[0]
            .double()
            .numpy()
        )


def lora_flags(adapters):
    """Registers each folder under its name."""
    return ("--enable-lora", "--lora-modules", *(f"{k}={v}" for k, v in adapters.items()))


def post_adapter(server, name, folder, **fields):
    body = {"lora_name": name, "lora_path": str(folder), **fields}
    return server.post("/v1/load_lora_adapter", body)


def load_adapter(server, name, folder, **fields):
    response = post_adapter(server, name, folder, **fields)
    assert response.status_code == 200, response.text
    return name


def unload_adapter(server, name):
    return server.post("/v1/unload_lora_adapter", {"lora_name": name})


def served_names(server):
    return [model["id"] for model in server.get("/v1/models").json()["data"]]
