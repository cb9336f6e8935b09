import { element, fromTemplate } from "./dom.js";
import { Reply } from "./reply.js";
import { Server } from "./server.js";

const RIVALS = 5;

// One conversation, with one model or adapter.
export class Column {
  node = fromTemplate("column");
  #models = this.node.querySelector("select");
  #turns = this.node.querySelector(".turns");
  #history = [];
  #following = false;
  #server;
  #about;

  // `home` is the page's own server. Its key never goes to another.
  constructor(home, report) {
    const other = this.node.querySelector("details");
    const [address, key] = other.querySelectorAll("input");
    other.onchange = async () => {
      try {
        await this.connect(address.value ? new Server(address.value, key.value) : home);
        report("");
      } catch (error) {
        const hint = error.status ? "" : ` Its --allowed-origins must list ${location.origin}.`;
        report(`${address.value} cannot be used: ${error.message}.${hint}`);
      }
    };
  }

  async connect(server, preferred = 0) {
    this.#models.replaceChildren();
    this.#server = server;
    const [about, { data }] = await Promise.all([server.get("about"), server.get("v1/models")]);
    this.#about = about;
    const label = ({ id, parent }) => (parent ? `${id} (adapter)` : id);
    this.#models.replaceChildren(...data.map((each) => new Option(label(each), each.id)));
    this.#models.selectedIndex = Math.min(preferred, data.length - 1);
  }

  clear() {
    this.#history = [];
    this.#turns.replaceChildren();
  }

  // A turn that gets no reply is left out of what later turns send.
  async send({ text, images, system, fields }, signal) {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const asked = { role: "user", content: [...parts, { type: "text", text }] };
    const pictures = images.map((src) => element("img", { src, alt: "An attached image" }));
    const history = this.#history;
    const reply = new Reply();
    this.#turns.append(
      element("article", { className: "user" }, ...pictures, element("p", {}, text)),
      reply.node,
    );
    this.#turns.scrollTop = this.#turns.scrollHeight;

    const most = this.#about?.max_logprobs;
    const body = {
      ...fields,
      model: this.#models.value,
      messages: [...(system ? [{ role: "system", content: system }] : []), ...history, asked],
      logprobs: true,
      top_logprobs: most < 0 ? RIVALS : Math.min(most, RIVALS),
      stream_interval: 1,
    };
    try {
      for await (const chunk of this.#server.chat(body, signal)) this.#follow(() => reply.add(chunk));
      this.#follow(() => reply.end());
    } catch (error) {
      this.#follow(() => reply.end(error));
    }
    if (reply.text) history.push(asked, { role: "assistant", content: reply.text });
  }

  // Keeps to the end, unless the reader has scrolled away from it. Measuring lays the text out
  // again, so it is done once a frame and not once a token.
  #follow(change) {
    const turns = this.#turns;
    if (!this.#following) {
      this.#following = true;
      const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
      requestAnimationFrame(() => {
        if (atEnd) turns.scrollTop = turns.scrollHeight;
        this.#following = false;
      });
    }
    change();
  }
}
