import { watch } from "./charts.js";
import { deleteChat, listChats, loadChat, newChat, saveChat } from "./chats.js";
import { Column } from "./column.js";
import { byId, element } from "./dom.js";
import { offerRetrieval } from "./retrieval.js";
import { Server } from "./server.js";

const home = new Server(new URL(".", location).href, sessionStorage.getItem("key"));
const settings = byId("settings").elements;
const report = (text) => (byId("notice").textContent = text);
const columns = [0, 1].map((index) => new Column(index, home, { report, edit, retry }));
const images = new Map(); // Each one's URL, by the button that removes it.
let replying; // An AbortController, while there is a reply to stop.
let chat;
let editing; // The number of the turn that the next message replaces, if any.

function describe(about) {
  const { version, device, self_check: check, generates, takes_images, sampling } = about;
  byId("device").textContent = `${version} · ${device}`;
  byId("attach").hidden = !takes_images;
  const verdict = byId("self-check");
  verdict.textContent = check.passed ? check.summary : "It was turned off.";
  if (!check.predicts_text) {
    verdict.append(element("p", { className: "failed" }, "This checkpoint does not predict ordinary text."));
  }
  for (const [name, value] of Object.entries(sampling)) settings[name].placeholder = value;
  for (const id of ["columns", "composer", "settings", "history"]) byId(id).hidden = !generates;
  if (!generates) offerRetrieval(home, about, report);
  report("");
}

async function connect() {
  try {
    describe(await home.get("about"));
    await Promise.all(columns.map((column, index) => column.connect(home, index)));
    byId("unlock").hidden = true;
    document.querySelector("main > form:not([hidden]) :is([name=query]:enabled, textarea)").focus();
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

function showChats() {
  const title = ({ turns: [first] }) => first.text.slice(0, 80) || "An image";
  const options = listChats().map((each) => new Option(title(each), each.id));
  byId("chats").replaceChildren(new Option("New", ""), ...options);
  byId("chats").value = chat.turns.length ? chat.id : "";
}

function open(next) {
  replying?.abort();
  chat = next;
  editing = undefined;
  sessionStorage.setItem("chat", chat.id);
  if (chat.turns.some((turn) => turn.replies[1])) settings.compare.checked = true;
  for (const column of columns) column.show(chat.turns);
  byId("send").textContent = "Send";
  applySettings();
  showChats();
}

function keep(kept) {
  try {
    if (!kept.isDeleted) saveChat(kept);
  } catch {
    report("The browser has no room to keep this chat. Delete some others.");
  }
  showChats();
}

// Replacing a turn that has later ones starts a new chat, so that those are not lost.
async function ask({ text, images }, number = chat.turns.length) {
  if (number < chat.turns.length) {
    const turns = chat.turns.slice(0, number);
    open(number === chat.turns.length - 1 ? { ...chat, turns } : newChat(turns));
  }
  const own = chat;
  const shown = columns.filter((column) => !column.node.hidden);
  const unanswered = { text: "", reasoning: "", footer: "Stopped", failed: false };
  own.turns.push({ text, images, replies: shown.map(() => unanswered) });
  keep(own);
  byId("send").textContent = "Stop";
  replying = new AbortController();
  const request = { system: settings.system.value, fields: samplingFields() };
  await Promise.all(shown.map((column) => column.send(own.turns, request, replying.signal)));
  replying = undefined;
  byId("send").textContent = "Send";
  keep(own);
}

function send() {
  const turn = { text: byId("message").value, images: [...images.values()] };
  if ((!turn.text.trim() && images.size === 0) || !byId("settings").reportValidity()) return;
  compose({ text: "", images: [] });
  ask(turn, editing);
}

function retry(number) {
  if (!replying) ask(chat.turns[number], number);
}

function edit(number) {
  if (replying) return;
  compose(chat.turns[(editing = number)]);
  byId("send").textContent = "Replace";
}

function compose(turn) {
  images.clear();
  byId("attachments").replaceChildren();
  for (const url of turn.images) addImage(url, "an image");
  byId("message").value = turn.text;
  byId("message").focus();
}

function addImage(src, name) {
  const button = element("button", { type: "button", title: "Remove" }, element("img", { src, alt: `Remove ${name}` }));
  button.onclick = () => images.delete(button) && button.remove();
  images.set(button, src);
  byId("attachments").append(button);
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onerror = () => report(`${file.name} cannot be read.`);
    reader.onload = () => addImage(reader.result, file.name);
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
  if (event.key !== "Escape") return;
  replying?.abort();
  if (editing !== undefined) open(chat);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = "";
};
byId("clear").onclick = () => {
  open(newChat());
  byId("message").focus();
};
byId("chats").onchange = ({ target }) => open(loadChat(target.value));
byId("delete").onclick = () => {
  chat.isDeleted = true; // A reply may still be streaming into it.
  deleteChat(chat);
  open(newChat());
};
window.onstorage = showChats;
byId("settings").onchange = applySettings;

byId("columns").append(...columns.map((column) => column.node));
open(loadChat(sessionStorage.getItem("chat")));
connect();
watch(home, byId("charts"));
