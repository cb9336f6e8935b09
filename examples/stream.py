import asyncio
import sys

from isoline import AsyncLLM, SamplingParams
from isoline.sampling_params import RequestOutputKind


async def main() -> None:
    engine = AsyncLLM(sys.argv[1])
    params = SamplingParams(temperature=0, max_tokens=24, output_kind=RequestOutputKind.DELTA)
    async for output in engine.generate("The capital of France is", params, request_id="one"):
        print(output.outputs[0].text, end="", flush=True)
    print()


asyncio.run(main())
