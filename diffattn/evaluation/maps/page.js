"use strict";
const { tokens, queries, models } = JSON.parse(document.getElementById("data").textContent);
const [query, layer, head, sink] = ["query", "layer", "head", "sink"].map((id) => document.getElementById(id));
const MEAN = -1, LEVELS = 32, RANKED = 10;
const starts = [0]; // of each query's row within a head
for (const at of queries) starts.push(starts.at(-1) + at + 1);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}
const shown = (at) => JSON.stringify(tokens[at].slice(0, 24));
const percent = (share) => `${(100 * share).toPrecision(3).replace("-", "−")}%`;

function colour(share) {
  const strength = Math.round(LEVELS * Math.sqrt(Math.min(Math.abs(share), 1))) / LEVELS;
  return strength ? `rgba(${share < 0 ? "213,94,0" : "0,114,178"},${0.7 * strength})` : "";
}

// A layer is decoded when it is first shown.
function unpacked(found, key, Type) {
  if (typeof found[key] === "string") {
    const text = atob(found[key]), bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    found[key] = new Type(bytes.buffer);
  }
  return found[key];
}

// The weights that a panel shows, and λ. Returns null if its model lacks the chosen layer, head or map.
function weightsOf({ model, kind }) {
  const found = model.layers[layer.value], row = query.selectedIndex, chosen = Number(head.value);
  if (!found || chosen >= found.heads || (kind === "second" && !found.second)) return null;
  const heads = chosen === MEAN ? [...Array(found.heads).keys()] : [chosen];
  const weights = new Float64Array(queries[row] + 1);
  let meanLambda = 0;
  for (const h of heads) {
    let parts = { [kind === "second" ? "second" : "first"]: 1 };
    if (kind === "signed" && found.second) {
      const [lam, factor] = ["lam", "factor"].map((key) => unpacked(found, key, Float32Array)[h * queries.length + row]);
      parts = { first: factor, second: -factor * lam };
      meanLambda += lam / heads.length;
    }
    for (const [key, factor] of Object.entries(parts)) {
      const roots = unpacked(found, key, Uint16Array).subarray(h * starts.at(-1) + starts[row]);
      for (let i = 0; i < weights.length; i++) weights[i] += (factor * (roots[i] / 65535) ** 2) / heads.length;
    }
  }
  return { weights, lambda: kind === "signed" && found.second ? meanLambda : null };
}

function step(select, by) {
  select.selectedIndex = Math.min(Math.max(select.selectedIndex + by, 0), select.length - 1);
}

function makePanel(model, kind, title) {
  const section = add(document.getElementById("panels"), "section");
  add(section, "h2", model.name + title);
  const text = add(section, "div", "", "text"), note = add(section, "p", "", "note");
  const panel = { model, kind, text, note, spans: tokens.map((token) => add(text, "span", token)), colours: [] };
  Object.assign(text, { tabIndex: 0, role: "group", ariaLabel: model.name + title });
  for (const at of queries) panel.spans[at].classList.add("kept");
  text.onclick = ({ target }) => {
    const row = queries.indexOf(panel.spans.indexOf(target));
    if (row >= 0) (query.selectedIndex = row), draw();
  };
  text.onmouseover = ({ target }) => {
    const at = panel.spans.indexOf(target);
    if (at >= 0) target.title = `token ${at}` + (at < panel.weights?.length ? `: ${percent(panel.weights[at])}` : "");
  };
  text.onkeydown = (event) => {
    const move = { ArrowLeft: [query, -1], ArrowRight: [query, 1], ArrowUp: [layer, -1], ArrowDown: [layer, 1] }[event.key];
    if (move) event.preventDefault(), step(...move), draw();
  };
  return panel;
}

let drawnAt = -1;
function draw() {
  const at = queries[query.selectedIndex], from = sink.checked && at ? 1 : 0;
  let top = 1e-9;
  for (const panel of panels) {
    Object.assign(panel, { weights: null, lambda: null }, weightsOf(panel));
    for (const weight of panel.weights?.subarray(from) ?? []) top = Math.max(top, Math.abs(weight));
  }
  for (const { spans, colours, weights, lambda, note } of panels) {
    spans.forEach((span, i) => {
      const wanted = colour((weights?.[i] ?? 0) / top);
      if (colours[i] !== wanted) span.style.backgroundColor = colours[i] = wanted;
      if (at === drawnAt) return;
      span.classList.toggle("later", i > at);
      span.classList.toggle("query", i === at);
    });
    if (!weights) {
      note.textContent = "This model has no such map here.";
      continue;
    }
    const most = [...weights.keys()].slice(from).sort((a, b) => weights[b] - weights[a]).slice(0, 3);
    const below = weights.reduce((sum, weight) => sum + Math.min(weight, 0), 0);
    note.textContent = `Most: ${most.map((i) => `${shown(i)} ${percent(weights[i])}`).join(", ")}.`
      + (from ? ` First token: ${percent(weights[0])}.` : "")
      + (lambda === null ? "" : ` Negative in all: ${percent(below)}. λ = ${lambda.toFixed(3)}.`);
  }
  drawnAt = at;
  for (const cell of cells) cell.element.classList.toggle("query", cell.layer === layer.value && String(cell.head) === head.value);
}

function makeOverview(model) {
  const overview = document.getElementById("overview"), grid = document.getElementById("grid");
  overview.hidden = false;
  overview.querySelector("h2").textContent = `The heads of ${model.name} whose second map cancels most`;
  const all = Object.entries(model.layers).flatMap(([layer, found], column) =>
    (found.cancelled ?? []).map((share, head) => ({ layer, head, share, column })));
  all.sort((a, b) => b.share - a.share);
  const choose = (cell) => ((layer.value = cell.layer), (head.value = cell.head), draw());
  grid.style.gridAutoColumns = "1fr";
  all.forEach((cell, rank) => {
    const name = `layer ${cell.layer}, head ${cell.head}`;
    cell.element = Object.assign(add(grid, "i"), { title: `${name}: ${percent(cell.share)}`, onclick: () => choose(cell) });
    cell.element.style.gridArea = `${cell.head + 1} / ${cell.column + 1}`;
    cell.element.style.backgroundColor = colour(-((cell.share / (all[0].share || 1)) ** 2)) || "#f4f4f4";
    if (rank < RANKED) {
      const item = add(document.getElementById("ranking"), "li");
      add(item, "button", name).onclick = () => choose(cell);
      add(item, "span", ` ${percent(cell.share)}`);
    }
  });
  [layer.value, head.value] = [all[0].layer, all[0].head];
  return all;
}

const isDifferential = (model) => Object.values(model.layers).some((found) => found.second);
const layers = models.flatMap((model) => Object.entries(model.layers));
for (const at of queries) query.add(new Option(`${at} ${shown(at)}`, at));
for (const number of [...new Set(layers.map(([number]) => Number(number)))].sort((a, b) => a - b)) layer.add(new Option(number, number));
head.add(new Option("mean of all", MEAN));
for (let h = 0; h < Math.max(...layers.map(([, found]) => found.heads)); h++) head.add(new Option(h, h));
query.selectedIndex = queries.length - 1;
if (queries.length < tokens.length) {
  document.getElementById("kept").textContent = `To stay small, this page keeps ${queries.length} of ${tokens.length} tokens as queries.`;
}
const KINDS = { first: ": first map", second: ": second map", signed: ": difference" };
const panels = models.flatMap((model) =>
  isDifferential(model) ? Object.entries(KINDS).map(([kind, title]) => makePanel(model, kind, title)) : [makePanel(model, "first", "")]);
const cells = models.some(isDifferential) ? makeOverview(models.find(isDifferential)) : [];
document.querySelector("form").onchange = draw;
for (const { text } of panels) { // the panels scroll together
  text.onscroll = () => panels.forEach((other) => other.text.scrollTop !== text.scrollTop && (other.text.scrollTop = text.scrollTop));
}
draw();
panels[0].text.scrollTop = panels[0].spans[queries.at(-1)].offsetTop - panels[0].text.clientHeight / 2;
