import sys

from PIL import Image

from isoline import LLM, SamplingParams

llm = LLM(model=sys.argv[1], limit_mm_per_prompt={"image": 1})
content = [
    {"type": "image_pil", "image_pil": Image.open(sys.argv[2])},
    {"type": "text", "text": "What is in this image?"},
]
(output,) = llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=64))
print(f"After {len(output.prompt_token_ids)} tokens of prompt: {output.outputs[0].text}")
