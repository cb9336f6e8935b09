import { watch } from "./charts.js";
import { Column } from "./column.js";
import { byId, element } from "./dom.js";
import { Server } from "./server.js";

const home = new Server(new URL(".", location).href, sessionStorage.getItem("key"));
const settings = byId("settings").elements;
const report = (text) => (byId("notice").textContent = text);
const columns = [new Column(home, report), new Column(home, report)];
const images = new Map(); // Each one's URL, by the button that removes it.
let replying; // An AbortController, while there is a reply to stop.

function describe({ version, device, self_check: check, generates, takes_images, sampling }) {
  byId("device").textContent = `${version} · ${device}`;
  byId("attach").hidden = !takes_images;
  const verdict = byId("self-check");
  verdict.textContent = check.passed ? check.summary : "It was turned off.";
  if (!check.predicts_text) {
    verdict.append(element("p", { className: "failed" }, "This checkpoint does not predict ordinary text."));
  }
  for (const [name, value] of Object.entries(sampling)) settings[name].placeholder = value;
  report(generates ? "" : "This model makes embeddings, and does not chat.");
}

async function connect() {
  try {
    describe(await home.get("about"));
    await Promise.all(columns.map((column, index) => column.connect(home, index)));
    byId("unlock").hidden = true;
    byId("message").focus();
  } catch (error) {
    if (error.status !== 401) return report(error.message);
    report(home.key ? "The server does not know that key." : "");
    byId("unlock").hidden = false;
    byId("key").focus();
  }
}

// Both columns get one seed, so that their replies differ only as their models do.
function samplingFields() {
  const fields = { seed: Math.floor(Math.random() * 2 ** 31) };
  for (const name of ["temperature", "top_p", "top_k", "seed", "max_tokens"]) {
    if (settings[name].value) fields[name] = settings[name].valueAsNumber;
  }
  const thinking = settings.thinking.value;
  if (thinking) fields.chat_template_kwargs = { enable_thinking: thinking === "true" };
  return fields;
}

async function send() {
  const text = byId("message").value;
  if ((!text.trim() && images.size === 0) || !byId("settings").reportValidity()) return;
  const turn = { text, images: [...images.values()], system: settings.system.value, fields: samplingFields() };
  images.clear();
  byId("attachments").replaceChildren();
  byId("message").value = "";
  byId("send").textContent = "Stop";
  replying = new AbortController();
  const shown = columns.filter((column) => !column.node.hidden);
  await Promise.all(shown.map((column) => column.send(turn, replying.signal)));
  replying = undefined;
  byId("send").textContent = "Send";
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onerror = () => report(`${file.name} cannot be read.`);
    reader.onload = () => {
      const picture = element("img", { src: reader.result, alt: `Remove ${file.name}` });
      const button = element("button", { type: "button", title: "Remove" }, picture);
      button.onclick = () => images.delete(button) && button.remove();
      images.set(button, reader.result);
      byId("attachments").append(button);
    };
    reader.readAsDataURL(file);
  }
}

function applySettings() {
  columns[1].node.hidden = !settings.compare.checked;
  document.body.classList.toggle("coloured", settings.colours.checked);
}

byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (home.key = byId("key").value.trim()));
  connect();
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  replying ? replying.abort() : send();
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) send();
};
byId("message").onpaste = (event) => {
  if (!byId("attach").hidden) attach(event.clipboardData.files);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") replying?.abort();
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
byId("clear").onclick = () => {
  replying?.abort();
  for (const column of columns) column.clear();
  byId("message").focus();
};
byId("settings").onchange = applySettings;

byId("columns").append(...columns.map((column) => column.node));
applySettings();
connect();
watch(home, byId("charts"));
