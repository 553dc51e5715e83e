// The fields for a model that takes tensors, and the request that they make.

import { segment } from "./api.js";
import { el, field } from "./dom.js";
import { pixels } from "./images.js";

const MAX_SHOWN = 256;
const JSON_TYPE = "application/json";
const TYPES = { json: JSON_TYPE, csv: "text/csv", npy: "application/x-npy" };

const sizes = (input) => (input.shape ?? [-1]).map(Math.abs);
const count = (shape) => shape.reduce((a, b) => a * b, 1);

function example(input) {
  const one = { BYTES: "hello world", BOOL: true }[input.datatype] ?? 1;
  if (count(sizes(input)) > MAX_SHOWN) return JSON.stringify(one);
  if (input.datatype === "BYTES" && count(sizes(input)) === 1) return one;
  return JSON.stringify(sizes(input).reduceRight((inner, size) => Array(size).fill(inner), one));
}

// JavaScript's numbers would round a large INT64, so those stay as they were typed.
const exact = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON ? JSON.rawJSON(context.source) : value;

function parse(text, what) {
  try {
    return JSON.parse(text, exact);
  } catch (error) {
    throw new Error(`${what} is not JSON: ${error.message}`);
  }
}

const isRectangular = (value, [size, ...rest]) =>
  Array.isArray(value) ? value.length === size && value.every((item) => isRectangular(item, rest)) : size === undefined;

// One value fills the whole shape. A flat list fills its last free size.
function tensor(input, value) {
  let shape = [];
  for (let inner = value; Array.isArray(inner); inner = inner[0]) shape.push(inner.length);
  if (!isRectangular(value, shape)) throw new Error(`The rows of ${input.name} differ in length or in depth`);
  let data = [value].flat(Infinity);
  if (!shape.length) {
    shape = sizes(input);
    data = Array(count(shape)).fill(value);
  } else if (input.shape && shape.length < input.shape.length) {
    shape = sizes(input);
    const free = input.shape.lastIndexOf(-1);
    if (free >= 0) shape[free] = Math.max(1, Math.floor(data.length / count(shape)));
  }
  const guess = { string: "BYTES", boolean: "BOOL" }[typeof data[0]] ?? "FP32";
  return { name: input.name, datatype: input.datatype ?? guess, shape, data };
}

function read(input, text) {
  const isText = input.datatype === "BYTES" && !text.trimStart().startsWith("[");
  return tensor(input, isText ? text : parse(text, input.name));
}

// With a raw header of size 0, the body is the one input.
async function fromFile(card, file, preset, tensors) {
  const type = TYPES[file.name.split(".").pop().toLowerCase()];
  const [only, other] = card.inputs ?? [];
  if (type) return { path: `predictions/${segment(card.name)}`, type, file };
  if (only?.datatype === "BYTES" && !other) {
    const headers = { "Inference-Header-Content-Length": "0" };
    return { path: `v2/models/${segment(card.name)}/infer`, type: "application/octet-stream", file, headers };
  }
  if (file.type.startsWith("image/") && only && !other) return tensors([await pixels(only, file, card.images, preset)]);
  throw new Error("The file must be JSON, CSV or NPY, or an image for a model with one input");
}

export function tensorFields(card) {
  const boxes = (card.inputs ?? []).map((input) => el("textarea", { rows: 1 }, input.optional ? "" : example(input)));
  const open = card.inputs ? null : el("textarea", { rows: 2 }, '{"input": [[1, 2, 3]]}');
  const start = '{"sequence_id": 1, "sequence_start": true, "sequence_end": true}';
  const steering = card.sequences ? el("textarea", { rows: 1 }, start) : null;
  const upload = el("input", { type: "file" });
  const presets = Object.keys(card.images.presets).map((name) => el("option", {}, name));
  const preset = el("select", {}, el("option", { value: "" }, card.images.own ? "The model's own" : "Not chosen"), ...presets);
  const takesImage = card.inputs?.length === 1 && card.inputs[0].datatype !== "BYTES" && (card.inputs[0].shape?.length ?? 4) >= 3;
  const label = ({ name, datatype, shape, optional }) =>
    el("span", {}, name, el("small", {}, ` ${datatype ?? "any type"} ${shape ? `[${shape.join(", ")}]` : ""}${optional ? ", optional" : ""}`));

  function ofTensors(inputs) {
    const parameters = steering ? parse(steering.value, "Parameters") : undefined;
    const model = `v2/models/${segment(card.name)}`;
    if (!card.streams) return { path: `${model}/infer`, type: JSON_TYPE, body: JSON.stringify({ inputs, parameters }) };
    const fields = { ...Object.fromEntries(inputs.map((input) => [input.name, input.data])), parameters };
    return { path: `${model}/generate_stream`, type: JSON_TYPE, body: JSON.stringify(fields), streams: true };
  }

  return {
    nodes: [
      ...boxes.map((box, at) => field(label(card.inputs[at]), box)),
      open && field("Inputs, by their names", open),
      steering && field("Parameters", steering),
      field("Or a file: JSON, CSV, NPY or an image", upload),
      takesImage ? field("Preprocessing of an image", preset) : null,
    ],
    async request() {
      if (upload.files[0]) return fromFile(card, upload.files[0], preset.value, ofTensors);
      if (open) return ofTensors(Object.entries(parse(open.value, "Inputs")).map(([name, value]) => tensor({ name }, value)));
      const filled = card.inputs.map((input, at) => [input, boxes[at].value]);
      return ofTensors(filled.filter(([input, text]) => text || !input.optional).map((pair) => read(...pair)));
    },
  };
}
