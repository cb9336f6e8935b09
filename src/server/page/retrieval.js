import { byId, element } from "./dom.js";

// The page for a model that embeds, reranks or classifies.
export function offerRetrieval(server, { labels }, report) {
  const form = byId("retrieval");
  const { query, texts } = form.elements;
  const classifies = labels.length > 1;
  form.hidden = false;
  query.disabled = query.parentNode.hidden = classifies;
  form.querySelector("button").textContent = classifies ? "Classify" : "Rank";

  async function rank(documents) {
    const { results } = await server.post("v1/rerank", { query: query.value, documents });
    return results.map((each) => [each.relevance_score.toFixed(3), documents[each.index]]);
  }

  async function classify(input) {
    const { data } = await server.post("classify", { input });
    return data.map(({ label, probs, index }) => [`${label} ${Math.max(...probs).toFixed(3)}`, input[index]]);
  }

  form.onsubmit = async (event) => {
    event.preventDefault();
    const row = (cells, tag) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
    const measure = classifies ? "Label" : labels.length ? "Score" : "Cosine similarity";
    try {
      const rows = await (classifies ? classify : rank)(texts.value.split("\n").filter((line) => line.trim()));
      form.querySelector("table").replaceChildren(row([measure, "Text"], "th"), ...rows.map((cells) => row(cells, "td")));
      report("");
    } catch (error) {
      report(error.message);
    }
  };
}
