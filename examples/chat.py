import sys

from isoline import LLM, SamplingParams
from isoline.sampling_params import StructuredOutputsParams

llm = LLM(model=sys.argv[1])
messages = [{"role": "user", "content": "What is the capital of France?"}]
print(llm.chat(messages, SamplingParams(temperature=0, max_tokens=32))[0].outputs[0].text)

schema = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
as_json = StructuredOutputsParams(json=schema, disable_any_whitespace=True)
params = SamplingParams(temperature=0, max_tokens=64, structured_outputs=as_json)
print(llm.chat(messages, params)[0].outputs[0].text)
