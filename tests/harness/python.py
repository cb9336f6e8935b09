"""Runs the Python package in a process of its own."""

import json

from harness.program import BUILD, Server

IMPORTABLE = {"PYTHONPATH": BUILD / "python"}

# Every key that vllm-neuron documents for the two towers.
NEURON_CONFIG = {
    "batch_size": 1,
    "ctx_batch_size": 1,
    "tkg_batch_size": 1,
    "seq_len": 1024,
    "max_context_length": 1024,
    "tp_degree": 2,
    "world_size": 2,
    "torch_dtype": "bfloat16",
    "attention_dtype": "bfloat16",
    "rpl_reduce_dtype": "bfloat16",
    "cast_type": "as-declared",
    "enable_bucketing": True,
    "context_encoding_buckets": [512, 1024],
    "token_generation_buckets": [512, 1024],
    "buckets": [1024],
    "fused_qkv": True,
    "qkv_kernel_enabled": True,
    "mlp_kernel_enabled": False,
    "attn_kernel_enabled": True,
    "logical_neuron_cores": 2,
    "logical_nc_config": 2,
    "cc_pipeline_tiling_factor": 2,
    "async_mode": True,
}

SCRIPT = """
import json

from isoline import LLM, SamplingParams
from isoline.lora.request import LoRARequest

llm = LLM(model={model!r}, trust_remote_code=True, dtype="bfloat16", tensor_parallel_size=2,
          max_num_seqs=1, max_model_len=1024, swap_space=0, enable_lora=True, max_loras=2,
          max_lora_rank=32,
          additional_config=dict(override_neuron_config=dict(
              text_neuron_config={neuron}, vision_neuron_config={neuron},
              lora_ckpt_json="adapters.json")),
          limit_mm_per_prompt={{"image": 1}}, enable_prefix_caching=False,
          enable_chunked_prefill=False)
params = SamplingParams(top_k=1, max_tokens=256, temperature=0.0)
adapter = [LoRARequest("adapter_a", lora_int_id=1, lora_path=" ")]
prompts = [{{"prompt": "Hello"}}]
outputs = [llm.generate(prompts, params, lora_request=each) for each in (adapter, None)]
print(json.dumps([each[0].outputs[0].text for each in outputs]))
"""


def vllm_script(folder, model, adapter):
    """Writes a script, to be run in `folder`, that prints the adapter's text and the model's."""
    (folder / "adapters.json").write_text(
        json.dumps({"lora-ckpt-paths": {"adapter_a": str(adapter)}})
    )
    (folder / "script.py").write_text(SCRIPT.format(model=str(model), neuron=NEURON_CONFIG))
    return folder / "script.py"


class ModuleServer(Server):
    def __init__(self, python, model, env=None):
        super().__init__(None, "--model", model, env=env)
        self._arguments[:2] = [str(python), "-m", "isoline.entrypoints.openai.api_server"]
