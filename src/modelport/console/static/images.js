// An image file as the tensor that a model takes, as `modelport infer` makes it.
// The steps are those of `codecs/preprocessing.py`.

const MAX_PIXELS = 2 ** 25;

// By Pillow's number for each: its radius, and its weight at a distance.
const FILTERS = {
  2: [1, (x) => 1 - x],
  3: [2, (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2)],
};

// Resizes the rows of a plane to `length`, and returns it transposed. A canvas would use another filter.
function resizeRows(plane, rows, columns, length, [radius, weight]) {
  const ratio = columns / length;
  const spread = Math.max(ratio, 1);
  const result = new Uint8ClampedArray(rows * length);
  for (let to = 0; to < length; to++) {
    const centre = (to + 0.5) * ratio;
    const start = Math.max(0, Math.round(centre - radius * spread));
    const end = Math.min(columns, Math.round(centre + radius * spread));
    const distances = Array.from({ length: end - start }, (_, at) => Math.abs(start + at + 0.5 - centre) / spread);
    const weights = distances.map((x) => (x < radius ? weight(x) : 0));
    const total = weights.reduce((a, b) => a + b);
    for (let row = 0; row < rows; row++) {
      let sum = 0;
      for (let at = 0; at < weights.length; at++) sum += weights[at] * plane[row * columns + start + at];
      result[to * rows + row] = Math.round(sum / total);
    }
  }
  return result;
}

// One plane for each channel.
async function decode(file, grey) {
  const image = await createImageBitmap(file, { colorSpaceConversion: "none", premultiplyAlpha: "none" });
  const { width, height } = image;
  const canvas = new OffscreenCanvas(width, height).getContext("2d");
  canvas.drawImage(image, 0, 0);
  const rgba = canvas.getImageData(0, 0, width, height).data;
  const plane = (value) => new Uint8ClampedArray(width * height).map((_, at) => value(4 * at));
  const planes = grey
    ? [plane((at) => Math.round(0.299 * rgba[at] + 0.587 * rgba[at + 1] + 0.114 * rgba[at + 2]))]
    : [0, 1, 2].map((channel) => plane((at) => rgba[at + channel]));
  return { planes, width, height };
}

// `fixed` has the input's height and width, with -1 where they are free.
function resizedSize({ height, width }, steps, fixed) {
  const size = steps.size ?? [height, width];
  if (steps.fit) return size.map((edge, at) => (fixed[at] > 0 ? fixed[at] : edge));
  if (steps.shortest_edge) return size.map((edge) => Math.floor((steps.shortest_edge * edge) / Math.min(...size)));
  return size;
}

// `choice` is the name of a preset, or empty for the model's own steps.
export async function pixels(input, file, { own, problem, presets }, choice) {
  const shape = input.shape ?? [-1, 3, -1, -1];
  const datatype = input.datatype ?? "FP32";
  const [a, b, c] = shape.slice(-3);
  const free = [a, b, c].every((size) => size === -1);
  const first = free || [1, 3].includes(a);
  if (![3, 4].includes(shape.length) || !(first || [1, 3].includes(c))) {
    throw new Error(`${input.name} does not have the shape of an image`);
  }
  if (["BOOL", "INT8"].includes(datatype)) throw new Error(`${input.name} is ${datatype}, which cannot hold an image's pixels`);
  const isInteger = datatype.includes("INT");
  const steps = presets[choice] ?? own ?? (isInteger && !free && !problem ? presets["zero-to-255"] : null);
  if (!steps) {
    const cause = problem ?? "it has no preprocessor_config.json beside it";
    throw new Error(`The model does not say how an image is prepared for ${input.name}: ${cause}. Choose the preprocessing.`);
  }
  const filter = FILTERS[steps.resample];
  if (!filter) throw new Error("The console lacks this model's resampling filter; use `modelport infer`");

  const [depth, ...fixed] = first ? [a, b, c] : [c, a, b];
  const image = await decode(file, depth === 1);
  const channels = image.planes.length;
  const [rows, columns] = resizedSize(image, steps, fixed);
  const [height, width] = steps.crop ?? [rows, columns];
  if (rows * columns > MAX_PIXELS) throw new Error(`The resized image would have ${rows} by ${columns} pixels; crop it first`);
  if ([height, width].some((size, at) => ![-1, size].includes(fixed[at]))) {
    throw new Error(`The preprocessing gives a height and width of ${height} and ${width}, which ${input.name} does not take`);
  }
  if (!isInteger && Math.max(steps.mean.length, steps.std.length) > channels) {
    throw new Error(`The preprocessing is for colour, but ${input.name} is grey`);
  }
  const [top, left] = [Math.floor((rows - height) / 2), Math.floor((columns - width) / 2)];
  const data = Array(channels * height * width);
  image.planes.forEach((original, channel) => {
    const narrowed = resizeRows(original, image.height, image.width, columns, filter);
    const plane = resizeRows(narrowed, columns, image.height, rows, filter);
    const [mean, std] = [steps.mean, steps.std].map((values) => values[channel] ?? values[0]);
    for (let at = 0; at < height * width; at++) {
      const [y, x] = [top + Math.floor(at / width), left + (at % width)];
      const pixel = y >= 0 && y < rows && x >= 0 && x < columns ? plane[y * columns + x] : 0;
      data[first ? channel * height * width + at : at * channels + channel] = isInteger ? pixel : (pixel * steps.scale - mean) / std;
    }
  });
  const dims = first ? [channels, height, width] : [height, width, channels];
  return { name: input.name, datatype, shape: shape.length === 4 ? [1, ...dims] : dims, data };
}
