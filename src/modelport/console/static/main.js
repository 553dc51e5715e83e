// The list of models and the chosen one's state, read once a second.

import { call, key, segment } from "./api.js";
import { byId, el, figure, setText, update } from "./dom.js";
import { History, plots } from "./plots.js";
import { showForm } from "./trial.js";

const MAX_LISTED = 200;

let state = null;
let formFor = null;
let controlError = ""; // of a load or unload call
let reads = 0;
const histories = new Map();
const links = new Map(); // they are kept, so that the one with the focus keeps it

function chosen() {
  const name = new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
  const named = state.models.find((model) => model.name.toWellFormed() === name);
  return named ?? state.models.find((model) => summary(model) === "READY") ?? state.models[0];
}

function summary({ versions }) {
  const states = versions.filter((row) => row.reason !== "unloaded").map((row) => row.state);
  return ["READY", "LOADING", "UNLOADING", "UNAVAILABLE"].find((each) => states.includes(each));
}

const inWords = (name) =>
  ({ UNAVAILABLE: "failed" })[name] ?? name?.toLowerCase() ?? (state.on_demand ? "on demand" : "not loaded");

function showList(current) {
  const wanted = byId("filter").value.toLowerCase();
  const matches = state.models.filter((model) => model.name.toLowerCase().includes(wanted));
  const items = matches.slice(0, MAX_LISTED).map((model) => {
    if (!links.has(model.name)) {
      links.set(model.name, el("li", {}, el("a", { href: `#${segment(model.name)}` })));
    }
    const link = links.get(model.name).firstChild;
    const how = summary(model);
    link.setAttribute("aria-current", model === current);
    update(link, [el("span", {}, model.name), el("span", { class: how ?? "quiet" }, inWords(how))]);
    return link.parentNode;
  });
  update(byId("models"), items);
  const hidden = matches.length - items.length;
  setText(byId("more"), hidden ? `${hidden} more; type to find one.` : matches.length ? "" : "No model.");
}

function versionRow(row) {
  const gone = row.reason === "unloaded";
  const workers = row.workers?.map((worker) => `${worker.device}, pid ${worker.pid}`).join("; ");
  const counts = [row.restarts, row.answered, row.failed].map((count) => figure(count ?? null));
  const why = row.reason && !gone ? `: ${row.reason}` : "";
  return el(
    "tr",
    {},
    el("td", {}, String(row.version ?? "all")),
    el("td", { class: gone ? "quiet" : row.state }, gone ? "unloaded" : inWords(row.state) + why),
    ...[row.platform ?? "", workers ?? "", ...counts].map((text) => el("td", {}, text)),
  );
}

function errorItems(model) {
  if (!state.errors) return [el("li", { class: "quiet" }, "Only those who may manage the server see them.")];
  const errors = state.errors.filter((error) => error.model === model.name).reverse();
  if (!errors.length) return [el("li", { class: "quiet" }, "None.")];
  return errors.map(({ time, count, request_id: id, message }) => {
    const about = [new Date(time * 1000).toLocaleTimeString(), count > 1 && `${count} times`, id && `request ${id}`];
    return el("li", {}, el("small", {}, about.filter(Boolean).join(", ")), el("div", {}, message));
  });
}

function show() {
  const model = state && chosen();
  byId("model").hidden = !model;
  if (!state) return update(byId("models"), []);
  setText(byId("version"), state.version);
  showList(model);
  if (!model) return;
  const ready = summary(model) === "READY";
  const inRow = model.versions.some((row) => row.reason === model.failure);
  setText(byId("name"), model.name);
  setText(byId("failure"), model.failure && !inRow ? `The last load failed: ${model.failure}` : inRow ? "" : controlError);
  setText(byId("load"), ready ? "Reload" : "Load");
  byId("load").hidden = !state.controls;
  byId("unload").hidden = !state.controls || !ready;
  byId("versions").hidden = !model.versions.length;
  update(byId("versions").tBodies[0], model.versions.map(versionRow));
  update(byId("plots"), histories.has(model.name) ? plots(histories.get(model.name)) : []);
  update(byId("errors"), errorItems(model));
  const identity = JSON.stringify([model.name, ready, key.get()]);
  if (identity !== formFor) showForm(byId("try"), model.name, ready, state.on_demand);
  formFor = identity;
}

async function read(plotted) {
  const number = ++reads;
  let fresh = state;
  let problem = "";
  try {
    fresh = await (await call("ui/state")).json();
  } catch (error) {
    const locked = error.status === 401;
    if (locked) [fresh, byId("key-form").hidden] = [null, false];
    problem = locked ? (key.get() ? "That key is not known." : "This server needs a key.") : error.message;
    if (!error.status) problem = `The server does not respond (${error.message}).`;
  }
  if (number !== reads) return;
  state = fresh;
  setText(byId("status"), problem);
  for (const model of plotted && !problem ? state.models : []) {
    if (!histories.has(model.name) && model.versions.length) histories.set(model.name, new History());
    histories.get(model.name)?.add(model, state);
  }
  show();
}

async function control(action) {
  const { name } = chosen();
  location.hash = segment(name);
  controlError = "";
  try {
    await call(`v2/repository/models/${segment(name)}/${action}`, { method: "POST" });
  } catch (error) {
    controlError = error.message;
  }
  formFor = null;
  await read();
  byId("load").focus();
}

async function start() {
  await read(true);
  // Only this call looks for models that have been added to a repository.
  if (state?.controls) await call("v2/repository/index", { method: "POST" }).catch(() => {});
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    await read(true);
  }
}

byId("load").onclick = () => control("load");
byId("unload").onclick = () => control("unload");
byId("filter").oninput = show;
byId("key-form").hidden = !key.get();
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  key.set(byId("key").value.trim());
  byId("key").value = "";
  read();
};
byId("models").onclick = (event) => event.target.closest("a") && byId("model").focus({ preventScroll: true });
window.onhashchange = () => {
  controlError = "";
  show();
};
start();
