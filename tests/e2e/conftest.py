import os

import huggingface_hub
import hypothesis
import pytest
import requests
import torch
import transformers

from harness.adapters import ENDS, PROJECTIONS, save_adapter
from harness.checkpoints import save_checkpoint

TRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A real GPU would become the default device. Tests that want one use the emulator.
if "ISOLINE_TEST_PLUGIN" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Two workers and their servers share two cores, where torch's threads would spin for each other.
torch.set_num_threads(1)
transformers.utils.logging.disable_progress_bar()
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A Qwen3 in BF16, with a tokenizer and a chat template. Copy it before changing it."""
    return save_checkpoint(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_checkpoint, tmp_path_factory):
    """Folders by name, of adapters that share no rank or kind. Copy one before changing it."""
    configs = {
        "plain": {},
        "dora": {"r": 16, "use_dora": True, "target_modules": ["k_proj", "up_proj", *ENDS]},
        "saved": {"r": 3, "target_modules": PROJECTIONS[:3], "modules_to_save": ["norm", *ENDS]},
    }
    folder = tmp_path_factory.mktemp("adapters")
    return {
        name: save_adapter(folder / name, tiny_checkpoint, seed, **config)
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.fixture(scope="session")
def hub():
    """Only an unreachable hub skips the tests that need it."""
    try:
        url = huggingface_hub.hf_hub_url(TRAINED_MODEL, "config.json")
        requests.head(url, timeout=30).raise_for_status()
    except (requests.ConnectionError, requests.Timeout) as error:
        pytest.skip(f"the hub is unreachable: {error}")


@pytest.fixture(scope="session")
def trained_model(hub):
    """The name of a trained model on the hub."""
    return TRAINED_MODEL
