// Stands in for the chat route, so that a test decides what a reply says and when. All other requests reach the server.

const realFetch = window.fetch;

const model = {
  /** The body of each chat request. */
  requests: [],
  /** If set, the answer of /v1/models. */
  list: null,
  /** If set, only the chat route answers. */
  isServerGone: false,

  /** Sends the headers of the last request, and then these chunks. */
  write(chunks) {
    this.respond(this.response);
    for (const chunk of chunks) {
      const data = chunk === "[DONE]" ? chunk : JSON.stringify(chunk);
      this.stream.enqueue(new TextEncoder().encode(`data: ${data}\n\n`));
    }
  },

  refuse(status, text) {
    this.respond(new Response(text, { status }));
  },

  breakOff() {
    this.stream.error(new TypeError("network error"));
    this.reject(new TypeError("Failed to fetch"));
  },
};

window.model = model;
window.fetch = (path, options) => {
  if (path === "v1/chat/completions") {
    model.requests.push(JSON.parse(options.body));
    model.response = new Response(new ReadableStream({ start: (stream) => (model.stream = stream) }));
    return new Promise((respond, reject) => Object.assign(model, { respond, reject }));
  }
  if (model.isServerGone) return Promise.reject(new TypeError("Failed to fetch"));
  if (path === "v1/models" && model.list) return Promise.resolve(Response.json({ data: model.list }));
  return realFetch(path, options);
};
