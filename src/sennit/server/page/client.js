// Calls to the server that gave this page. Paths are relative, so a proxy may put it under a prefix.

export class ServerError extends Error {
  constructor(error, status) {
    super(error.message);
    this.status = status;
    this.code = error.code;
  }
}

export async function call(path, key, options = {}) {
  // A header holds bytes, and the server compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key.trim()));
  const headers = { "Content-Type": "application/json", ...(bytes && { Authorization: `Bearer ${bytes}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new ServerError(body.error ?? { message: `the server answered ${response.status}` }, response.status);
}

// Yields a list of chunks for each read, so that a page that has fallen behind draws once for all of them.
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, timings_per_token: true });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection ended before the reply did");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
    yield data.filter((chunk) => !chunk.error);
    const failure = data.find((chunk) => chunk.error);
    if (failure) throw new ServerError(failure.error);
    if (lines.includes("data: [DONE]")) return;
  }
}

// Sennit's metrics without their prefix, and the cache's bytes by group.
export async function readMetrics(key) {
  const text = await (await call("metrics", key)).text();
  const metrics = { groups: {} };
  for (const [, name, group, value] of text.matchAll(/^sennit_(\w+)(?:\{group="(.*)"\})? (\S+)$/gm)) {
    if (group) metrics.groups[group] = Number(value);
    else metrics[name] = Number(value);
  }
  return metrics;
}
