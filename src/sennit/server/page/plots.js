// Live plots of the server's throughput and cache, from a reading of /metrics each second.

import { readMetrics } from "./client.js";
import { element } from "./markdown.js";

const NUM_POINTS = 60;
const [WIDTH, HEIGHT, MARGIN] = [300, 90, 4];
const NUM_COLOURS = 5;

export const count = (value, digits = 0) => value.toLocaleString("en", { maximumFractionDigits: digits });
const size = (bytes) => (bytes < 2 ** 30 ? `${count(bytes / 2 ** 20, 1)} MiB` : `${count(bytes / 2 ** 30, 1)} GiB`);

class Plot {
  series = new Map();

  constructor(id, format) {
    this.figure = document.getElementById(id);
    this.format = format;
  }

  add(values) {
    for (const [name, value] of Object.entries(values)) {
      this.series.set(name, [...(this.series.get(name) ?? []), value].slice(-NUM_POINTS));
    }
    const top = Math.max(1, ...[...this.series.values()].flat());
    const lines = [];
    const legend = [];
    for (const [name, points] of this.series) {
      const line = document.createElementNS("http://www.w3.org/2000/svg", "polyline");
      const x = (index) => (WIDTH * (NUM_POINTS - points.length + index)) / (NUM_POINTS - 1);
      const y = (value) => HEIGHT - MARGIN - ((HEIGHT - 2 * MARGIN) * value) / top;
      line.setAttribute("points", points.map((value, index) => `${x(index)},${y(value)}`).join(" "));
      const peak = element("small", `peak ${this.format(Math.max(...points))}`);
      const entry = element("li", `${name} ${this.format(points.at(-1))} `, peak);
      for (const each of [line, entry]) each.classList.add(`series-${lines.length % NUM_COLOURS}`);
      lines.push(line);
      legend.push(entry);
    }
    this.figure.querySelector("svg").replaceChildren(...lines);
    this.figure.querySelector("ul").replaceChildren(...legend);
  }
}

// `key()` gives the API key, or null while there is no use in asking.
export async function watchServer(key) {
  const throughput = new Plot("throughput", count);
  const cache = new Plot("cache", size);
  for (let before = null; ; await new Promise((wake) => setTimeout(wake, 1000))) {
    const now = document.hidden || key() === null ? null : await readMetrics(key()).catch(() => null);
    if (now) {
      now.seconds = performance.now() / 1000;
      cache.add(now.groups);
      cache.figure.querySelector("figcaption small").textContent = `of ${size(now.cache_budget_bytes)}`;
    }
    if (now && before) {
      const rate = (name) => Math.max(0, now[name] - before[name]) / (now.seconds - before.seconds);
      const generated = rate("num_generated_tokens_total");
      throughput.add({ generated, prompt: Math.max(0, rate("num_computed_tokens_total") - generated) });
    }
    before = now;
  }
}
