import sys

from isoline import LLM, SamplingParams
from isoline.lora.request import LoRARequest

llm = LLM(model=sys.argv[1], enable_lora=True, max_lora_rank=64)
adapters = [None, LoRARequest("tuned", lora_int_id=1, lora_path=sys.argv[2])]
base, tuned = llm.generate(["Hello"] * 2, SamplingParams(temperature=0), lora_request=adapters)
print("base:", repr(base.outputs[0].text))
print("tuned:", repr(tuned.outputs[0].text))
