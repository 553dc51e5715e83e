// The last two minutes of one model, from the differences of its counts.

import { el, figure } from "./dom.js";

const KEPT = 120;
const PLOTS = [
  ["Requests a second", ["rate", ""], ["failures", " failed"]],
  ["Median latency, ms", ["p50", ""], ["p99", " p99"]],
  ["Queue", ["queued", ""]],
  ["Rows in a batch", ["batch", ""]],
];

export class History {
  points = [];
  #last = null;

  add(model, state) {
    const running = model.versions.filter((version) => version.latencies);
    const sum = (pick) => running.reduce((total, version) => total + pick(version), 0);
    const now = { clock: state.clock };
    for (const name of ["answered", "failed", "rows", "batches"]) now[name] = sum((v) => v[name]);
    now.latencies = [...state.latency_bounds_ms, 0].map((_, at) => sum((v) => v.latencies[at]));
    const last = this.#last;
    this.#last = now;
    // Counts begin again when a version goes.
    if (!last || now.clock <= last.clock || now.answered < last.answered || now.failed < last.failed) return;
    const gain = (name) => now[name] - last[name];
    const counts = now.latencies.map((count, at) => count - last.latencies[at]);
    this.points.push({
      rate: gain("answered") / gain("clock"),
      failures: gain("failed") / gain("clock"),
      p50: quantile(0.5, counts, state.latency_bounds_ms),
      p99: quantile(0.99, counts, state.latency_bounds_ms),
      queued: sum((version) => version.queued),
      batch: gain("batches") > 0 ? gain("rows") / gain("batches") : null,
    });
    if (this.points.length > KEPT) this.points.shift();
  }
}

// Within a bucket it is interpolated, as Prometheus does.
function quantile(share, counts, bounds) {
  let rank = share * counts.reduce((a, b) => a + b, 0);
  if (rank <= 0) return null;
  for (const [at, bound] of bounds.entries()) {
    const low = at ? bounds[at - 1] : 0;
    if (rank <= counts[at]) return low + ((bound - low) * rank) / counts[at];
    rank -= counts[at];
  }
  return bounds.at(-1);
}

export function plots({ points }) {
  return PLOTS.map(([title, ...series]) => {
    const top = Math.max(0, ...points.flatMap((point) => series.map(([name]) => point[name] ?? 0)));
    const latest = series.map(([name, word]) => el("span", {}, `${figure(points.at(-1)?.[name] ?? null)}${word} `));
    const lines = series.map(([name]) => el("path", { d: line(points.map((p) => p[name]), top || 1) }));
    const about = { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" };
    return el(
      "figure",
      {},
      el("figcaption", {}, title, el("b", {}, ...latest)),
      el("svg", about, ...lines),
      el("small", {}, `0 to ${figure(top)}, over ${points.length} s`),
    );
  });
}

function line(values, top) {
  const step = 100 / Math.max(20, values.length - 1);
  return values
    .map((value, at) => {
      if (value === null) return "";
      const place = `${100 - (values.length - 1 - at) * step} ${97 - (94 * value) / top}`;
      return at && values[at - 1] !== null ? `L${place}` : `M${place}h0`;
    })
    .join("");
}
