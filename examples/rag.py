import sys

import requests
from openai import OpenAI

QUESTION = "In which city does Mira live?"
NOTES = [
    "Mira's brother plays the cello.",
    "Bread rises faster in a warm kitchen.",
    "Mira lives in Lisbon, near the river.",
    "The city council meets on Mondays.",
    "Otters hold hands while they sleep.",
]

embedder_url, reranker_url, writer_url = sys.argv[1:]
embedder = OpenAI(base_url=f"{embedder_url}/v1", api_key="none")
writer = OpenAI(base_url=f"{writer_url}/v1", api_key="none")

reply = embedder.embeddings.create(
    model=embedder.models.list().data[0].id, input=[QUESTION, *NOTES]
)
query, *vectors = (entry.embedding for entry in reply.data)
similarities = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
nearest = [note for _, note in sorted(zip(similarities, NOTES, strict=True), reverse=True)[:3]]

ranked = requests.post(f"{reranker_url}/rerank", json={"query": QUESTION, "documents": nearest})
ranked.raise_for_status()
best = ranked.json()["results"][0]["document"]["text"]
print("source:", best)

answer = writer.chat.completions.create(
    model=writer.models.list().data[0].id,
    messages=[{"role": "user", "content": f"{best}\n\n{QUESTION}"}],
    temperature=0,
    max_tokens=24,
)
print("answer:", answer.choices[0].message.content)
