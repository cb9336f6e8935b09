import { action, copy, element, fromTemplate } from "./dom.js";
import { markdown } from "./markdown.js";

const ODDS = [0.1, 0.3, 0.6, 0.9];
const OPEN = "<think>";
const CLOSE = "</think>";

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;

// One reply, as it streams in. It is shown as Markdown, or as its tokens while those are coloured.
export class Reply {
  node = fromTemplate("reply");
  #reasoning = this.node.querySelector(".reasoning");
  #thoughts = this.#reasoning.querySelector("p");
  #content = this.node.querySelector(".content");
  #footer = this.node.querySelector("footer");
  #rendering = false;
  #inThought = false;
  #partialTag = "";
  #held = []; // The tokens whose text the server has yet to send.
  #started = performance.now();
  #firstToken;
  #usage;
  #reachedLimit = false;

  constructor(retry) {
    this.node.querySelector(".tools").append(action("Copy", () => copy(this.text)), action("Retry", retry));
  }

  // Shows what `end` returned.
  restore({ text, reasoning, footer, failed }) {
    this.#write(this.#thoughts, reasoning);
    this.#write(this.#content, text);
    this.#close(footer, failed);
  }

  get text() {
    return this.#content.textContent;
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice || choice.delta.role) return;
    this.#firstToken ??= performance.now();
    this.#reachedLimit = choice.finish_reason === "length";
    this.#held.push(...(choice.logprobs?.content ?? []));
    const { reasoning, content } = choice.delta;
    if (reasoning) this.#write(this.#thoughts, reasoning);
    if (content) this.#addContent(content);
    if (reasoning || content) this.#held = [];
    if (!this.#rendering) requestAnimationFrame(() => this.#render());
    this.#rendering = true;
  }

  end(error) {
    this.#write(this.#inThought ? this.#thoughts : this.#content, this.#partialTag);
    const failed = Boolean(error) && error.name !== "AbortError";
    const footer = failed ? error.message : error ? "Stopped" : this.#figures();
    this.#close(footer, failed);
    return { text: this.text, reasoning: this.#thoughts.textContent, footer, failed };
  }

  #close(footer, failed) {
    this.node.removeAttribute("aria-busy");
    this.#footer.classList.toggle("failed", failed);
    this.#footer.textContent = footer;
    this.#render();
  }

  #render() {
    this.#rendering = false;
    this.node.querySelector(".markdown").replaceChildren(...markdown(this.text));
  }

  #figures() {
    const tokens = this.#usage.completion_tokens;
    const rate = (1000 * (tokens - 1)) / Math.max(performance.now() - this.#firstToken, 1);
    return (
      `${tokens} tokens${this.#reachedLimit ? " (the limit)" : ""} · ${rate.toFixed(1)} a second · ` +
      `the first after ${((this.#firstToken - this.#started) / 1000).toFixed(2)} s`
    );
  }

  // A server without a reasoning parser leaves the tags in the content.
  #addContent(more) {
    let text = this.#partialTag + more;
    const tail = text.slice(Math.max(text.lastIndexOf("<"), 0));
    const isPartial = [OPEN, CLOSE].some((tag) => tag !== tail && tag.startsWith(tail));
    this.#partialTag = isPartial ? tail : "";
    text = text.slice(0, text.length - this.#partialTag.length);
    if (!this.#inThought && !this.text && text.trimStart().startsWith(OPEN)) {
      this.#inThought = true;
      text = text.trimStart().slice(OPEN.length);
    }
    // After the reasoning, or after an opening tag in mid-answer, a closing tag is only quoted.
    const close = text.indexOf(CLOSE);
    const isQuoted =
      !this.#inThought &&
      close >= 0 &&
      (this.#thoughts.hasChildNodes() || (this.text + text.slice(0, close)).includes(OPEN));
    const end = isQuoted ? -1 : close;
    if (end < 0) return this.#write(this.#inThought ? this.#thoughts : this.#content, text);
    // The prompt may have opened it, and then all so far was reasoning.
    this.#thoughts.append(...this.#content.childNodes);
    this.#write(this.#thoughts, text.slice(0, end));
    this.#inThought = false;
    this.#write(this.#content, text.slice(end + CLOSE.length));
  }

  #write(paragraph, text) {
    if (!paragraph.hasChildNodes()) text = text.replace(/^\n+/, "");
    if (text) paragraph.append(this.#held.length ? this.#coloured(text) : text);
    this.#reasoning.hidden = !this.#thoughts.hasChildNodes();
  }

  #coloured(text) {
    const token = this.#held.reduce((a, b) => (b.logprob < a.logprob ? b : a));
    const rivals = token.top_logprobs.filter((each) => each.token !== token.token);
    const title = [token, ...rivals]
      .map((each) => `${percent(each.logprob)} ${JSON.stringify(each.token)}`)
      .join("\n");
    const span = element("span", { title }, text);
    span.dataset.odds = ODDS.filter((least) => Math.exp(token.logprob) > least).length;
    return span;
  }
}
