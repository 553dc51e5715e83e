// A request as a command and as a program. It is { path, type, headers, body }, or has a `file` for a body.

import { key, root } from "./api.js";

const MAX_INLINE = 4000;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const headers = (request) => Object.entries({ "Content-Type": request.type, ...request.headers });

function source({ body, file }) {
  if (file) return file.name;
  return body.length > MAX_INLINE ? "request.json" : null;
}

export function curl(request) {
  const file = source(request);
  return [
    `curl ${request.streams ? "-N " : ""}${quoted(root + request.path)}`,
    ...headers(request).map((pair) => `-H ${quoted(pair.join(": "))}`),
    ...(key.get() ? ['-H "Authorization: Bearer $KEY"'] : []),
    file ? `--data-binary ${quoted(`@./${file}`)}` : `--data-raw ${quoted(request.body)}`,
  ].join(" \\\n  ");
}

// A string in JSON is one in Python too.
export function python(request) {
  const text = (value) => JSON.stringify(value);
  const file = source(request);
  const plain = !file && !/['\\\x00-\x1f]/.test(request.body);
  const secret = key.get() ? ', "Authorization": "Bearer " + os.environ["KEY"]' : "";
  const body = file ? `open(${text(file)}, "rb")` : `${plain ? `'${request.body}'` : text(request.body)}.encode()`;
  return [
    ...(secret ? ["import os"] : []),
    "import requests",
    "",
    "response = requests.post(",
    `    ${text(root + request.path)},`,
    `    headers={${headers(request).map((pair) => pair.map(text).join(": ")).join(", ")}${secret}},`,
    `    data=${body},`,
    ...(request.streams
      ? ["    stream=True,", ")", "for line in response.iter_lines():", "    print(line.decode())"]
      : [")", "print(response.text)"]),
  ].join("\n");
}
