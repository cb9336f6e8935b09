import sys

from isoline import LLM

llm = LLM(model=sys.argv[1], runner="pooling")
query, *documents = llm.embed(["a map of a hill", "a map of a hill", "a recipe for soup"])
for document in documents:
    pairs = zip(query.outputs.embedding, document.outputs.embedding, strict=True)
    print(f"similarity {sum(a * b for a, b in pairs):.3f}")
