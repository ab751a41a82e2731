"use strict";
const { tokens, queries, models } = JSON.parse(document.getElementById("data").textContent);
const controls = ["query", "layer", "head", "target", "sink"].map((id) => document.getElementById(id));
const [query, layer, head, target, sink] = controls;
const MEAN = -1, LEVELS = 32, RANKED = 10, CANCELLED = "cancelled";
const starts = [0]; // of each query's row within a head
for (const at of queries) starts.push(starts.at(-1) + at + 1);

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}
const shown = (from, to = from + 1) => JSON.stringify(tokens.slice(from, to).join("").slice(0, 24));
const total = (weights, [from, to]) => weights.subarray(from, to).reduce((sum, weight) => sum + weight, 0);
const percent = (share) => `${(100 * share).toPrecision(3).replace("-", "−")}%`;

function colour(share) {
  const strength = Math.round(LEVELS * Math.sqrt(Math.min(Math.abs(share), 1))) / LEVELS;
  return strength ? `rgba(${share < 0 ? "213,94,0" : "10,132,198"},${0.7 * strength})` : "";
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

// A map of the chosen query, and λ. Returns null if the model lacks the layer, head or map.
function weightsOf(model, kind, number, chosen) {
  const found = model.layers[number], row = query.selectedIndex;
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

// The spans of tokens between blank lines, or else between line ends.
function passagesAt(border) {
  const ends = tokens.flatMap((token, at) => (border.test((tokens[at - 1] ?? "") + token) && token.includes("\n") ? [at + 1] : []));
  return [...ends, tokens.length].map((end, n) => [ends[n - 1] ?? 0, end]).filter((span) => tokens.slice(...span).join("").trim());
}

function makePanel(model, kind, title) {
  const section = add(document.getElementById("panels"), "section");
  add(section, "h2", model.name + title);
  const text = add(section, "div", "", "text"), note = add(section, "p", "", "note");
  const spans = tokens.map((token) => add(text, "span", token, token.includes("\n") ? "break" : ""));
  const panel = { model, kind, text, note, spans, colours: [], hovered: 0 };
  Object.assign(text, { tabIndex: 0, role: "group", ariaLabel: model.name + title });
  text.onmousedown = (event) => event.shiftKey && (event.preventDefault(), text.focus()); // which would select the text
  text.onclick = (event) => {
    const at = spans.indexOf(event.target);
    if (at < 0) return;
    if (event.shiftKey || !queries.includes(at)) target.value = [at, at + 1];
    else query.value = at;
    draw();
  };
  text.onmouseover = (event) => ((panel.hovered = Math.max(spans.indexOf(event.target), 0)), writeTooltip(panel));
  text.onkeydown = (event) => {
    const across = event.shiftKey ? target : query;
    const move = { ArrowLeft: [across, -1], ArrowRight: [across, 1], ArrowUp: [layer, -1], ArrowDown: [layer, 1] }[event.key];
    if (move) event.preventDefault(), step(...move), draw();
  };
  return panel;
}

function writeTooltip({ spans, hovered, weights }) {
  spans[hovered].title = `token ${hovered}` + (hovered < weights?.length ? `: ${percent(weights[hovered])}` : "");
}

let drawnFor = "";
function draw(remember = "pushState") {
  const at = queries[query.selectedIndex], from = sink.checked && at ? 1 : 0;
  const span = target.value === CANCELLED ? null : target.value.split(",").map(Number);
  const isNew = drawnFor !== (drawnFor = `${at} ${target.value}`);
  let top = 1e-9;
  for (const panel of panels) {
    Object.assign(panel, { weights: null, lambda: null }, weightsOf(panel.model, panel.kind, layer.value, Number(head.value)));
    for (const weight of panel.weights?.subarray(from) ?? []) top = Math.max(top, Math.abs(weight));
    writeTooltip(panel);
  }
  for (const { spans, colours, weights, lambda, note } of panels) {
    spans.forEach((token, i) => {
      const wanted = colour((weights?.[i] ?? 0) / top);
      if (colours[i] !== wanted) token.style.backgroundColor = colours[i] = wanted;
      if (!isNew) return;
      token.classList.toggle("later", i > at);
      token.classList.toggle("query", i === at);
      token.classList.toggle("target", Boolean(span) && span[0] <= i && i < span[1]);
    });
    if (!weights) {
      note.textContent = "This model has no such map here.";
      continue;
    }
    const most = [...weights.keys()].slice(from).sort((a, b) => weights[b] - weights[a]).slice(0, 3);
    const below = weights.reduce((sum, weight) => sum + Math.min(weight, 0), 0);
    note.textContent = (span && span[0] <= at ? `On ${shown(...span)}: ${percent(total(weights, span))}. ` : "")
      + `Most: ${most.map((i) => `${shown(i)} ${percent(weights[i])}`).join(", ")}.`
      + (from ? ` First token: ${percent(weights[0])}.` : "")
      + (lambda === null ? "" : ` Negative in all: ${percent(below)}. λ = ${lambda.toFixed(3)}.`);
  }
  if (isNew) drawHeads(span, at), follow(at);
  for (const cell of cells) cell.element.classList.toggle("query", cell.layer === layer.value && String(cell.head) === head.value);
  const address = "#" + new URLSearchParams(controls.map(({ id, value }) => [id, id === "sink" ? sink.checked : value]));
  if (location.protocol !== "about:" && address !== location.hash) history[remember](null, "", address); // a notebook's frame has none
}

// Scroll the panels, which move together, if the query is out of sight.
function follow(at) {
  const { text, spans } = panels[0], { offsetTop, offsetHeight } = spans[at];
  if (offsetTop < text.scrollTop || offsetTop + offsetHeight > text.scrollTop + text.clientHeight) text.scrollTop = offsetTop - text.clientHeight / 2;
}

function showAddress() {
  const saved = new URLSearchParams(location.hash.slice(1));
  for (const select of [query, layer, head, target]) {
    if ([...select.options].some((option) => option.value === saved.get(select.id))) select.value = saved.get(select.id);
  }
  sink.checked = saved.get("sink") !== "false";
  draw("replaceState");
  if (!saved.size && cells.length) choose(cells.reduce((best, cell) => (cell.model === best.model && cell.share > best.share ? cell : best)), "replaceState");
}

function choose(cell, remember) {
  layer.value = cell.layer;
  head.value = cell.head;
  draw(remember);
}

// For each model, every head by its attention on `span`, or by what it cancels, and then the totals by passage.
let cells = [];
function drawHeads(span, at) {
  const overview = document.getElementById("overview"), table = document.getElementById("passages");
  const isLater = span && span[0] > at;
  const byModel = models.map((model) => Object.entries(model.layers).flatMap(([layer, found], column) =>
    Array.from({ length: found.heads }, (_, head) => {
      const { weights } = weightsOf(model, "signed", layer, head);
      return { model, layer, head, column, weights, share: isLater ? undefined : span ? total(weights, span) : found.cancelled?.[head] };
    })));
  cells = byModel.flat().filter((cell) => cell.share !== undefined);
  const top = cells.reduce((most, cell) => Math.max(most, Math.abs(cell.share)), 1e-9);
  overview.replaceChildren();
  if (isLater) add(overview, "p", `No head can look at ${shown(...span)}, because it comes after the query. Choose a later query.`);
  models.forEach((model, index) => {
    const ranked = byModel[index].filter((cell) => cell.share !== undefined).sort((a, b) => b.share - a.share);
    if (!ranked.length) return;
    const section = add(overview, "section");
    add(section, "h2", `${model.name}: the heads ${span ? `that look at ${shown(...span)}` : "whose second map cancels most"}`);
    const ranking = add(section, "ol", "", "ranking"), grid = add(section, "div", "", "grid");
    add(section, "p", `Layers run across and heads down. The strongest colour is ${percent(top)}.`, "note");
    ranked.forEach((cell, rank) => {
      const name = `layer ${cell.layer}, head ${cell.head}`;
      cell.element = Object.assign(add(grid, "i"), { title: `${name}: ${percent(cell.share)}`, onclick: () => choose(cell) });
      Object.assign(cell.element.style, { gridArea: `${cell.head + 1} / ${cell.column + 1}`, backgroundColor: colour(cell.share / top) });
      if (rank >= RANKED) return;
      const item = add(ranking, "li");
      add(item, "button", name).onclick = () => choose(cell);
      add(item, "span", ` ${percent(cell.share)}`);
    });
  });
  const meanOn = (passage) => byModel.map((heads) => heads.reduce((sum, cell) => sum + total(cell.weights, passage), 0) / heads.length);
  const rows = passages.map((passage) => [shown(...passage), ...meanOn(passage).map(percent)]);
  table.replaceChildren();
  for (const [n, texts] of [["passage", ...models.map((model) => model.name)], ...rows].entries()) {
    const row = add(table, "tr");
    for (const text of texts) add(row, n ? "td" : "th", text);
  }
}

const isDifferential = (model) => Object.values(model.layers).some((found) => found.second);
const layers = models.flatMap((model) => Object.entries(model.layers));
const passages = [/\n\s*\n/, /\n/].map(passagesAt).find((found, n) => n || found.length > 1);
for (const at of queries) query.add(new Option(`${at} ${shown(at)}`, at));
for (const number of [...new Set(layers.map(([number]) => Number(number)))].sort((a, b) => a - b)) layer.add(new Option(number, number));
head.add(new Option("mean of all", MEAN));
for (let h = 0; h < Math.max(...layers.map(([, found]) => found.heads)); h++) head.add(new Option(h, h));
if (models.some(isDifferential)) target.add(new Option("none: show what is cancelled", CANCELLED));
passages.forEach((passage, n) => target.add(new Option(`passage ${n + 1} ${shown(...passage)}`, passage)));
tokens.forEach((_, at) => target.add(new Option(`${at} ${shown(at)}`, [at, at + 1])));
query.selectedIndex = queries.length - 1;
if (queries.length < tokens.length) {
  document.getElementById("kept").textContent = `To stay small, this page keeps ${queries.length} of ${tokens.length} tokens as queries.`;
}
const KINDS = { first: ": first map", second: ": second map", signed: ": difference" };
const panels = models.flatMap((model) =>
  isDifferential(model) ? Object.entries(KINDS).map(([kind, title]) => makePanel(model, kind, title)) : [makePanel(model, "first", "")]);
document.querySelector("form").onchange = () => draw();
for (const { text } of panels) { // the panels scroll together
  text.onscroll = () => panels.forEach((other) => other.text.scrollTop !== text.scrollTop && (other.text.scrollTop = text.scrollTop));
}
onhashchange = showAddress;
showAddress();
