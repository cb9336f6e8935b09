import { action, element, fromTemplate } from "./dom.js";
import { Reply } from "./reply.js";
import { Server } from "./server.js";

const RIVALS = 5;

// A chat's turns, with the replies of one model or adapter.
export class Column {
  node = fromTemplate("column");
  #models = this.node.querySelector("select");
  #turns = this.node.querySelector(".turns");
  #index;
  #actions;
  #following = false;
  #server;
  #about;

  // `home` is the page's own server. Its key never goes to another. `edit` and `retry` are given
  // the number of a turn.
  constructor(index, home, { report, edit, retry }) {
    this.#index = index;
    this.#actions = { edit, retry };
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

  show(turns) {
    this.#turns.replaceChildren();
    turns.forEach((turn, number) => {
      if (turn.replies[this.#index]) this.#append(turn, number).restore(turn.replies[this.#index]);
    });
  }

  #append({ text, images }, number) {
    const pictures = images.map((src) => element("img", { src, alt: "An attached image" }));
    const reply = new Reply(() => this.#actions.retry(number));
    const edit = action("Edit", () => this.#actions.edit(number));
    this.#turns.append(
      element("article", { className: "user" }, ...pictures, element("p", {}, text), edit),
      reply.node,
    );
    this.#turns.scrollTop = this.#turns.scrollHeight;
    return reply;
  }

  // Answers the last turn. One that got no reply is left out of what later turns send.
  async send(turns, { system, fields }, signal) {
    const asked = ({ text, images }) => {
      const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
      return { role: "user", content: [...parts, { type: "text", text }] };
    };
    const turn = turns.at(-1);
    const history = turns.slice(0, -1).flatMap((each) => {
      const content = each.replies[this.#index]?.text;
      return content ? [asked(each), { role: "assistant", content }] : [];
    });
    const reply = this.#append(turn, turns.length - 1);

    const most = this.#about?.max_logprobs;
    const body = {
      ...fields,
      model: this.#models.value,
      messages: [...(system ? [{ role: "system", content: system }] : []), ...history, asked(turn)],
      logprobs: true,
      top_logprobs: most < 0 ? RIVALS : Math.min(most, RIVALS),
      stream_interval: 1,
    };
    try {
      for await (const chunk of this.#server.chat(body, signal)) this.#follow(() => reply.add(chunk));
      this.#follow(() => (turn.replies[this.#index] = reply.end()));
    } catch (error) {
      this.#follow(() => (turn.replies[this.#index] = reply.end(error)));
    }
  }

  // Keeps to the end, unless the reader has scrolled away from it. Measuring lays the text out
  // again, so it is done once a frame and not once a token.
  #follow(change) {
    const turns = this.#turns;
    const atEnd = !this.#following && turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
    change(); // First, so that its Markdown is rendered before the scrolling.
    if (this.#following) return;
    this.#following = true;
    requestAnimationFrame(() => {
      if (atEnd) turns.scrollTop = turns.scrollHeight;
      this.#following = false;
    });
  }
}
