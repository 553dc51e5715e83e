// The fields for models that take no tensors: handlers, and those on OpenAI's routes.

import { segment } from "./api.js";
import { el, field } from "./dom.js";

const JSON_TYPE = "application/json";

export function handlerFields(card) {
  const type = el("input", { value: JSON_TYPE });
  const body = el("textarea", { rows: 3 }, "[[1, 2, 3]]");
  const upload = el("input", { type: "file" });
  upload.onchange = () => {
    const file = upload.files[0];
    if (file) type.value = file.name.endsWith(".npy") ? "application/x-npy" : file.type || "application/octet-stream";
  };
  return {
    nodes: [field("Content type", type), field("Body", body), field("Or a file", upload)],
    request: () => ({ path: `predictions/${segment(card.name)}`, type: type.value, body: body.value, file: upload.files[0] }),
  };
}

export function openaiFields(card) {
  const [api] = card.openai;
  const text = el("textarea", { rows: 2 }, "Hello");
  const turns = el("div", { class: "turns", role: "log" });
  const forget = el("button", { type: "button" }, "New chat");
  const messages = [];
  forget.onclick = () => {
    messages.length = 0;
    turns.replaceChildren();
  };
  const addTurn = (role, words) => turns.appendChild(el("div", { class: `turn ${role}` }, words));
  const streams = api !== "input";
  return {
    nodes: [turns, field(api === "messages" ? "Message" : "Text", text)],
    buttons: api === "messages" ? [forget] : [],
    request() {
      const content = api === "messages" ? [...messages, { role: "user", content: text.value }] : text.value;
      const path = { messages: "v1/chat/completions", prompt: "v1/completions", input: "v1/embeddings" }[api];
      const more = streams ? { stream: true, max_tokens: 256 } : {};
      return { path, type: JSON_TYPE, body: JSON.stringify({ model: card.name, [api]: content, ...more }), streams };
    },
    // It gives what takes each piece of the response.
    begin() {
      if (api !== "messages") turns.replaceChildren();
      addTurn("user", text.value);
      const response = { role: "assistant", content: "" };
      const shown = addTurn("assistant", "");
      if (api === "messages") {
        messages.push({ role: "user", content: text.value }, response);
        text.value = "";
      }
      return ({ choices: [choice] }) => {
        response.content += choice?.delta?.content ?? choice?.text ?? "";
        shown.textContent = response.content;
      };
    },
  };
}
