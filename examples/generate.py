import sys

from isoline import LLM, SamplingParams

llm = LLM(model=sys.argv[1])
prompts = ["The capital of France is", "Water boils at"]
for output in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, logprobs=1)):
    reply = output.outputs[0]
    print(f"{output.prompt}{reply.text} (logprob {reply.cumulative_logprob:.2f})")
