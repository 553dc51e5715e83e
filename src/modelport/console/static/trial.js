// The form that sends a request to a model, and shows its response.

import { call, errorOf, events, segment, texts } from "./api.js";
import { handlerFields, openaiFields } from "./bodies.js";
import { el, figure } from "./dom.js";
import { curl, python } from "./snippets.js";
import { tensorFields } from "./tensors.js";

const MAX_SHOWN = 100_000;

let running = null; // the AbortController of the form that is shown
let shown = 0;

// A model that loads on demand does so when it is asked for its inputs, so that takes a click.
export async function showForm(place, name, ready, onDemand) {
  const number = ++shown;
  running?.abort();
  if (!ready) {
    const load = el("button", {}, "Load it");
    load.onclick = () => showForm(place, name, true, onDemand);
    place.replaceChildren(el("div", { class: "row quiet" }, "It is not serving.", onDemand ? load : null));
    return;
  }
  place.replaceChildren();
  let content;
  try {
    content = form(await (await call(`ui/models/${segment(name)}`)).json());
  } catch (error) {
    content = el("p", { class: "bad" }, error.message);
  }
  if (number === shown) place.replaceChildren(content);
}

function form(card) {
  const fields = (card.openai.length ? openaiFields : card.payload ? handlerFields : tensorFields)(card);
  const stop = el("button", { type: "button", hidden: "" }, "Stop");
  const status = el("span", { class: "quiet", role: "status" });
  const result = el("div", { class: "result", id: "result" });
  const lines = { curl: el("pre", { id: "curl", tabindex: 0 }), python: el("pre", { id: "python", tabindex: 0 }) };
  const made = el(
    "form",
    {},
    ...fields.nodes,
    el("div", { class: "row" }, el("button", { class: "main" }, "Send"), stop, ...(fields.buttons ?? []), status),
    result,
    el("details", { open: "" }, el("summary", {}, "curl"), lines.curl),
    el("details", {}, el("summary", {}, "Python"), lines.python),
  );

  async function prepare() {
    const request = await fields.request();
    lines.curl.textContent = curl(request);
    lines.python.textContent = python(request);
    return request;
  }

  const preview = () => prepare().catch(() => {}); // sending says what is wrong
  made.oninput = made.onchange = preview;
  made.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) made.requestSubmit();
  };
  made.onsubmit = async (event) => {
    event.preventDefault();
    running?.abort();
    const controller = (running = new AbortController());
    stop.onclick = () => controller.abort();
    [stop.hidden, status.textContent] = [false, "Waiting"];
    result.replaceChildren();
    const began = performance.now();
    let outcome;
    try {
      const { path, type, body, file, headers, streams } = await prepare();
      const options = { method: "POST", body: file ?? body, signal: controller.signal };
      const response = await call(path, { ...options, headers: { "Content-Type": type, ...headers } });
      await (streams ? showEvents(response, result, fields) : showBody(response, result));
      outcome = `Answered in ${figure(performance.now() - began)} ms`;
    } catch (error) {
      outcome = controller.signal.aborted ? "Stopped" : "Failed";
      if (!controller.signal.aborted) result.append(el("p", { class: "bad", role: "alert" }, error.message));
    }
    if (running === controller) [stop.hidden, status.textContent] = [true, outcome];
  };
  preview();
  return made;
}

function output(result) {
  const box = result.appendChild(el("pre", { tabindex: 0 }));
  let size = 0;
  return (text) => {
    if (size < MAX_SHOWN) box.append(text.slice(0, MAX_SHOWN - size));
    if (size < MAX_SHOWN && (size += text.length) >= MAX_SHOWN) box.append("\n(The rest is left out.)");
  };
}

async function showEvents(response, result, fields) {
  const [take, write] = [fields.begin?.(), output(result)];
  for await (const data of events(response)) {
    if (!take) write(`${data}\n`);
    else if (data === "[DONE]") return;
    else if (errorOf(JSON.parse(data))) throw new Error(errorOf(JSON.parse(data)));
    else take(JSON.parse(data));
  }
}

async function showBody(response, result) {
  const type = response.headers.get("Content-Type") ?? "";
  const size = response.headers.get("Inference-Header-Content-Length");
  if (/^image\/(png|jpeg|gif|webp)/.test(type)) {
    result.append(el("img", { src: URL.createObjectURL(await response.blob()), alt: "The model's response" }));
  } else if (size) {
    output(result)(binaryOutputs(await response.arrayBuffer(), Number(size)));
  } else {
    const write = output(result);
    for await (const text of texts(response)) write(text);
  }
}

const ARRAYS = {
  BOOL: Uint8Array, UINT8: Uint8Array, UINT16: Uint16Array, UINT32: Uint32Array, UINT64: BigUint64Array,
  INT8: Int8Array, INT16: Int16Array, INT32: Int32Array, INT64: BigInt64Array,
  FP16: globalThis.Float16Array, FP32: Float32Array, FP64: Float64Array,
};

function binaryOutputs(buffer, at) {
  const decode = (bytes) => new TextDecoder().decode(bytes);
  const lines = JSON.parse(decode(buffer.slice(0, at))).outputs.map(({ name, datatype, shape, parameters }) => {
    const bytes = buffer.slice(at, (at += parameters.binary_data_size));
    const strings = [];
    for (let next = 0; datatype === "BYTES" && next < bytes.byteLength; ) {
      const end = next + 4 + new DataView(bytes).getUint32(next, true);
      strings.push(decode(bytes.slice(next + 4, (next = end))));
    }
    const values = ARRAYS[datatype] ? new ARRAYS[datatype](bytes) : strings;
    return `${name} ${datatype} [${shape}]: ${values.join(", ")}`;
  });
  return lines.join("\n");
}
