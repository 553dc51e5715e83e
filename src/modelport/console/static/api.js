// Calls to the server. The key is kept for this tab only.

export const root = new URL("../..", import.meta.url).href;

export const key = {
  get: () => sessionStorage.getItem("modelport-key") ?? "",
  set: (value) => sessionStorage.setItem("modelport-key", value),
};

export const segment = (name) => encodeURIComponent(name.toWellFormed());

// It throws an Error with the server's own words, and its `status`.
export async function call(path, { headers = {}, ...options } = {}) {
  if (key.get()) headers = { ...headers, Authorization: `Bearer ${key.get()}` };
  const response = await fetch(root + path, { cache: "no-store", headers, ...options });
  if (response.ok) return response;
  const text = await response.text();
  let message = text || response.statusText;
  try {
    message = errorOf(JSON.parse(text)) ?? message;
  } catch {
    // It is not JSON, and is shown as it is.
  }
  throw Object.assign(new Error(`${response.status}: ${message}`), { status: response.status });
}

export const errorOf = (body) => body.error?.message ?? body.error ?? body.message;

export async function* texts(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece; !(piece = await reader.read()).done; ) yield piece.value;
}

// The data of each server-sent event.
export async function* events(response) {
  let rest = "";
  for await (const text of texts(response)) {
    const lines = (rest + text).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield line.slice(5).trim();
  }
}
