// One server's API.
export class Server {
  constructor(address, key) {
    this.base = new URL(address.replace(/(\/v1)?\/*$/, "/"));
    this.key = key;
  }

  // An error has the server's own message, and its `status`.
  async fetch(path, options = {}) {
    const headers = { ...options.headers };
    if (this.key) headers.Authorization = `Bearer ${this.key}`;
    const response = await fetch(new URL(path, this.base), { ...options, headers });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    const message = error?.message ?? error ?? `The server answered ${response.status}.`;
    throw Object.assign(new Error(message), { status: response.status });
  }

  async get(path) {
    return (await this.fetch(path)).json();
  }

  async post(path, body) {
    return (await this.#send(path, body)).json();
  }

  #send(path, body, signal) {
    const headers = { "Content-Type": "application/json" };
    return this.fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  }

  // Yields the chunks of a reply.
  async *chat(body, signal) {
    const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
    const response = await this.#send("v1/chat/completions", streamed, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", part; !(part = await reader.read()).done; ) {
      const lines = (rest + part.value).split("\n");
      rest = lines.pop();
      for (const line of lines) {
        if (line === "data: [DONE]") return;
        if (!line.startsWith("data: ")) continue;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new Error(chunk.error.message);
        yield chunk;
      }
    }
    throw new Error("The connection was lost.");
  }
}
