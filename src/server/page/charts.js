import { fromTemplate } from "./dom.js";

const POINTS = 120; // One a second. These two are the charts' viewBox.
const HEIGHT = 30;

// Each reads a value from the metrics and their rates. `scale` is the least that fills the chart.
const CHARTS = [
  { name: "Generated tokens/s", scale: 10, read: (now, rate) => rate("generation_tokens_total") },
  {
    name: "Prompt tokens/s",
    scale: 10,
    read: (now, rate) => rate("prompt_tokens_total") - rate("prompt_tokens_cached_total"),
  },
  { name: "Running", scale: 4, read: (now) => now.num_requests_running },
  { name: "Waiting", scale: 4, read: (now) => now.num_requests_waiting },
  { name: "Cache in use, %", scale: 5, read: (now) => (100 * now.kv_cache_usage_perc) / now.cache_config_info },
];

// Adds up the replicas.
function parse(text) {
  const values = {};
  for (const [, name, value] of text.matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm)) {
    values[name] = (values[name] ?? 0) + Number(value);
  }
  return { ...values, seconds: performance.now() / 1000 };
}

function draw({ name, scale, node, values }) {
  const highest = Math.max(...values);
  const first = POINTS + 1 - values.length;
  const y = (value) => HEIGHT - 1 - ((HEIGHT - 2) * value) / Math.max(scale, highest);
  const points = values.map((value, i) => `${first + i},${y(value)}`).join(" ");
  const shown = (value) => String(Math.round(10 * value) / 10);
  node.querySelector("polyline").setAttribute("points", points);
  node.querySelector("polygon").setAttribute("points", `${first},${HEIGHT} ${points} ${POINTS},${HEIGHT}`);
  node.querySelector("b").textContent = `${shown(values.at(-1))} (peak ${shown(highest)})`;
  node.querySelector("svg").ariaLabel = `${name}, over time`;
}

export async function watch(server, parent) {
  const charts = CHARTS.map((chart) => ({ ...chart, node: fromTemplate("chart"), values: [] }));
  for (const { name, node } of charts) {
    node.querySelector("span").textContent = name;
    parent.append(node);
  }
  for (let before; ; await new Promise((wake) => setTimeout(wake, 1000))) {
    let now;
    try {
      now = parse(await (await server.fetch("metrics")).text());
    } catch {
      for (const { node } of charts) node.querySelector("b").textContent = "no answer";
      continue;
    }
    const rate = (name) => (before ? (now[name] - before[name]) / (now.seconds - before.seconds) : 0);
    for (const chart of charts) {
      chart.values = [...chart.values.slice(-POINTS), Math.max(chart.read(now, rate), 0)];
      draw(chart);
    }
    before = now;
  }
}
