"use strict";
// Text from the model or the user reaches the page through textContent alone.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const range = (count) => [...Array(count).keys()];

function unpack({ shape, type, data: encoded }) {
  const bytes = Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0));
  const values = new { "<f4": Float32Array, "<i4": Int32Array, "<u2": Uint16Array }[type](bytes.buffer);
  const row = (...index) => {
    const start = index.reduce((offset, i, axis) => (offset + i) * shape[axis + 1], 0);
    return values.subarray(start, start + shape.at(-1));
  };
  return Object.assign(row, { shape });
}

const at = Object.fromEntries(Object.entries(data.arrays).map(([name, packed]) => [name, unpack(packed)]));
const [depth, length, heads] = at.q.shape;

// The address holds the view, so that Back and a reload return to it.
const view = data.view;
const stored = new URLSearchParams(location.hash.slice(1));
let isHeld = stored.has("held"); // until a token is held, the pointer chooses one
for (const [name, count] of [["layer", depth], ["head", heads], ["token", length]]) {
  if (/^\d+$/.test(stored.get(name)) && stored.get(name) < count) view[name] = Number(stored.get(name));
}

function remember() {
  if (location.protocol === "about:") return; // a notebook's frame has no address
  history.replaceState(null, "", `#${new URLSearchParams(view)}${isHeld ? "&held" : ""}`);
}

const kinds = at.kinds();
const slotOf = (layer, query, key) => at.slots(kinds[layer], query)[key]; // -1 if that layer hides the key

function weight(layer, head, query, key) {
  const slot = slotOf(layer, query, key);
  return slot < 0 ? 0 : at.weights(layer, head)[slot] / 65535;
}

function make(tag, content = [], className = "", share = null) {
  const element = document.createElement(tag);
  element.append(...[content].flat());
  if (className) element.className = className;
  if (share !== null) element.style.setProperty("--share", share);
  return element;
}

const isolated = (text) => make("bdi", text);
const cell = (content, className, share) => make("td", content, className, share);
const fixed = (value, digits, width) => value.toFixed(digits).padStart(width);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function vector(values, size, shown = values.length) {
  const numbers = [...values].slice(0, shown).map((value) => fixed(value, 2, 6));
  return cell(numbers.join(" ") + (size > numbers.length ? " …" : ""));
}

function fill(id, header, rows) {
  const top = header.length ? [make("thead", make("tr", header.map((title) => make("th", title))))] : [];
  byId(id).replaceChildren(...top, make("tbody", rows.map((cells) => make("tr", cells))));
}

// Unlike scrollIntoView, this never moves the page.
function reveal(element) {
  const box = element.closest(".scroll, #tokens");
  const [inner, outer] = [element, box].map((each) => each.getBoundingClientRect());
  const margin = box.id === "tokens" ? 0 : 30; // clear of a table's fixed heading and total
  if (box.matches("#tokens, .keys") && (inner.top < outer.top + margin || inner.bottom > outer.bottom - margin)) {
    box.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
  }
  if (!box.matches(".keys") && (inner.left < outer.left + 2 * margin || inner.right > outer.right)) {
    box.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}

function showSteps({ layer, head, token }) {
  const group = Math.floor((head * at.k.shape[2]) / heads);
  const size = data.headSize;
  const labelled = (label, values, count) => [make("th", label), vector(values, count)];
  byId("chosen").textContent = data.pieces[token];
  const numbered = { "embedding row": data.ids[token], "+ position": token };
  fill("embedding", [], data.inputSteps.map((title, step) =>
    labelled(`${title} ${numbered[title] ?? ""}`, at.inputs(step, token), data.width)));
  const seen = range(length).filter((key) => slotOf(layer, token, key) >= 0);
  const shareOf = (key) => weight(layer, head, token, key);
  const heaviest = [...seen].sort((a, b) => shareOf(b) - shareOf(a)).slice(0, 3);
  byId("mask").replaceChildren(
    `The mask hides ${length - seen.length || "none"} of the ${length} tokens from it. Largest weights:`,
    ...heaviest.flatMap((key) => [" ", make("bdi", data.pieces[key], "piece"), ` ${shareOf(key).toFixed(2)}`]),
  );
  fill("query", [], [labelled(`query in layer ${layer}, head ${head}`, at.q(layer, token, head), size)]);
  const scaling = at.raw ? `score (÷ √${size}, modified)` : `score (÷ √${size})`;
  fill("keys", ["token", "key", "query · key", scaling, "weight", "value"],
    seen.map((key) => {
      const slot = slotOf(layer, token, key);
      const score = at.scores(layer, head)[slot];
      const raw = at.raw ? at.raw(layer, head)[slot] : score * Math.sqrt(size);
      const share = weight(layer, head, token, key);
      return [
        cell(isolated(data.pieces[key]), key === token ? "current" : ""),
        vector(at.k(layer, key, group), size, 3),
        cell(fixed(raw, 2, 8)),
        cell(fixed(score, 3, 7)),
        cell(share.toFixed(3), "bar", share),
        vector(at.v(layer, key, group), data.valueSize, 3),
      ];
    }));
  const total = seen.reduce((sum, key) => sum + shareOf(key), 0).toFixed(3);
  byId("keys").append(make("tfoot", make("tr", ["total", "", "", "", total, ""].map((text) => make("th", text)))));
  byId("keys").querySelectorAll(".current").forEach(reveal);
  fill("mixed", [], [labelled("Σ weight × value", at.head_out(layer, token, head), data.valueSize)]);
}

function showSource({ layer, head, token }) {
  const scores = at.cross_scores(layer, head, token);
  const weights = at.cross_weights(layer, head, token);
  fill("cross", ["source token", "score", "weight"], data.sourcePieces.map((piece, key) => {
    const share = weights[key] / 65535;
    return [cell(isolated(piece)), cell(fixed(scores[key], 3, 7)), cell(share.toFixed(3), "bar", share)];
  }));
}

function showLayers({ layer, token }) {
  const sites = data.updates.map(([site]) => site);
  const titles = data.updates.map(([, title]) => title);
  const longest = sites.map((site) => Math.max(1e-9, ...range(depth).map((i) => at[site](i)[token])));
  const ranks = data.lens.length ? data.lens[0][0].map((_, rank) => (rank ? "" : "top predictions")) : [];
  fill("layers", ["layer", ...titles, ...ranks], range(depth).map((i) => [
    cell(i === depth - 1 && data.lens.length ? `${i}: the prediction` : String(i), i === layer ? "current" : ""),
    ...sites.map((site, n) => cell(fixed(at[site](i)[token], 2, 7), "bar", at[site](i)[token] / longest[n])),
    ...(data.lens[i]?.[token] ?? []).map(([piece, chance]) => cell([isolated(piece), ` ${percent(chance)}`], "bar", chance)),
  ]));
}

function showPrediction({ token }) {
  byId("prediction").replaceChildren(...data.lens.at(-1)[token].map(([piece, chance], rank) =>
    make(rank ? "span" : "strong", [make("bdi", piece, "piece"), ` ${percent(chance)}`])));
  byId("lens").querySelectorAll(".current").forEach((each) => each.classList.remove("current"));
  const column = byId("lens").querySelectorAll(`tr > :nth-child(${token + 2})`);
  column.forEach((each) => each.classList.add("current"));
  reveal(column[0]);
}

function choose(change) {
  const { layer, head, token } = Object.assign(view, change);
  byId("layer").value = layer;
  byId("head").value = head;
  tokenButtons.forEach((button, key) => {
    button.style.setProperty("--share", Math.sqrt(weight(layer, head, token, key)));
    button.classList.toggle("hidden", slotOf(layer, token, key) < 0);
    button.setAttribute("aria-pressed", key === token);
    button.tabIndex = key === token ? 0 : -1;
  });
  headButtons.flat().forEach((button, i) => {
    button.setAttribute("aria-pressed", i === layer * heads + head);
    button.tabIndex = i === layer * heads + head ? 0 : -1;
  });
  showSteps(view);
  if (data.sourcePieces.length) showSource(view);
  showLayers(view);
  if (data.lens.length) showPrediction(view);
}

function hold(change) {
  isHeld ||= "token" in change;
  choose(change);
  reveal(tokenButtons[view.token]);
  remember();
}

function headButton(layer, head) {
  const canvas = Object.assign(make("canvas", [], length <= 32 ? "coarse" : ""), { width: length, height: length });
  const image = new ImageData(length, length);
  for (let i = 0; i < length * length; i++) {
    image.data.set([64, 128, 246, 255 * Math.sqrt(weight(layer, head, Math.floor(i / length), i % length))], 4 * i);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  const button = Object.assign(make("button", canvas), { title: `Layer ${layer}, head ${head}` });
  button.onclick = () => hold({ layer, head });
  button.onkeydown = (event) => {
    const [down, across] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
    const next = headButtons[layer + down]?.[head + across];
    if (!next) return;
    event.preventDefault();
    next.click();
    next.focus();
  };
  return button;
}

const tokenButtons = data.pieces.map((piece, token) => {
  const button = Object.assign(make("button", isolated(piece)), { title: `Token ${token}, id ${data.ids[token]}` });
  button.onmouseenter = () => isHeld || choose({ token });
  button.onclick = () => hold({ token });
  button.onkeydown = (event) => {
    const from = view.token;
    const next = { ArrowLeft: from - 1, ArrowUp: from - 1, ArrowRight: from + 1, ArrowDown: from + 1, Home: 0, End: length - 1 }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return; // those go back and forward
    event.preventDefault();
    tokenButtons[next]?.focus({ preventScroll: true });
    tokenButtons[next]?.click();
  };
  return button;
});
byId("tokens").append(...tokenButtons);

const headButtons = range(depth).map((layer) => range(heads).map((head) => headButton(layer, head)));
byId("grid").style.gridTemplateColumns = `16px repeat(${heads}, minmax(20px, 96px))`;
byId("grid").append(
  ...["", ...range(heads)].map((head) => make("span", String(head))),
  ...headButtons.flatMap((buttons, layer) => [make("span", String(layer)), ...buttons]),
);

for (const [name, count] of [["layer", depth], ["head", heads]]) {
  byId(name).append(...range(count).map((i) => new Option(i, i)));
  byId(name).onchange = (event) => hold({ [name]: Number(event.target.value) });
}

if (data.lens.length) {
  fill("lens", ["layer", ...data.pieces.map(isolated)], data.lens.map((tokens, layer) => [
    make("th", String(layer)),
    ...tokens.map(([[piece, chance]]) => Object.assign(cell(isolated(piece), "shaded", chance), { title: percent(chance) })),
  ]));
}
if (data.similarity.length) {
  const layers = range(data.similarity[0][1].length - 1); // with a source, the encoder's
  fill("similarity", ["word", "table", ...layers.map(String)], data.similarity.map(([word, cosines]) => [
    cell(isolated(word)),
    ...cosines.map((cosine) => cell(cosine.toFixed(3), "shaded", Math.max(0, cosine))),
  ]));
}
choose({});
reveal(tokenButtons[view.token]);
addEventListener("pageshow", () => choose({})); // by then a browser has put its own idea of the menus back
byId("tokens").onmouseleave = remember;
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  isHeld = false;
  remember();
});
// Whatever gets the focus must stop below the controls.
const controls = document.querySelector("nav");
document.querySelector("main").addEventListener("focusin", ({ target }) => {
  const covered = controls.getBoundingClientRect().bottom - target.getBoundingClientRect().top;
  if (covered > 0 && target.matches(":focus-visible")) scrollBy(0, -covered - 8);
});
