// The controls, and the address, which holds the view so that Back and a reload return to it.
const view = { ...data.view };
let isHeld = data.isHeld; // until a token is held, the pointer chooses one

function readAddress() {
  const stored = new URLSearchParams(location.hash.slice(1));
  const read = (name, count) => (/^\d+$/.test(stored.get(name)) && stored.get(name) < count ? Number(stored.get(name)) : null);
  const layer = read("layer", depth) ?? view.layer;
  const token = read("token", length);
  isHeld ||= token !== null;
  choose({ layer, head: read("head", data.layers[layer].heads) ?? view.head, token: token ?? view.token });
  reveal(tokenButtons[view.token]);
}

function writeAddress() {
  if (location.protocol === "about:") return; // a notebook's frame has no address
  const { layer, head, token } = view;
  history.replaceState(null, "", `#${new URLSearchParams(isHeld ? { layer, head, token } : { layer, head })}`);
}

function choose(change) {
  const { heads, mixer } = data.layers[Object.assign(view, change).layer];
  if (heads) view.head = Math.min(view.head, heads - 1);
  byId("head").disabled = !heads;
  if (byId("head").length !== heads) byId("head").replaceChildren(...range(heads).map((i) => new Option(i, i)));
  byId("layer").value = view.layer;
  byId("head").value = view.head;

  const weights = mixer.scores ? weightsOf(mixer.scores, Math.min(view.head, mixer.heads - 1), view.token) : [];
  tokenButtons.forEach((button, key) => {
    button.style.setProperty("--share", Math.min(1, Math.sqrt(Math.abs(weights[key] ?? 0))));
    button.classList.toggle("hidden", weights[key] === null);
    button.setAttribute("aria-pressed", key === view.token);
    button.tabIndex = key === view.token ? 0 : -1;
  });
  grids.forEach((mark) => mark(view));
  showSteps(view);
  showLayers(view);
  if (data.lens.length) showPrediction(view);
}

function hold(change) {
  isHeld ||= "token" in change;
  choose(change);
  reveal(tokenButtons[view.token]);
  writeAddress();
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

const grids = [headGrid("grid", data.layers.map(({ mixer }) => mixer), "Layer", hold)];
if (data.sourcePieces.length) grids.push(headGrid("cross-grid", data.layers.map(({ cross }) => cross), "Cross-attention in layer", hold));

byId("layer").append(...range(depth).map((i) => new Option(i, i)));
for (const name of ["layer", "head"]) byId(name).onchange = (event) => hold({ [name]: Number(event.target.value) });

if (data.lens.length) {
  fill("lens", ["layer", ...data.pieces.map(isolated)], data.lens.map((tokens, layer) => [
    make("th", String(layer)),
    ...tokens.map(([[piece, chance]]) => Object.assign(cell(isolated(piece), "shaded", chance), { title: percent(chance) })),
  ]));
}
if (data.similarity.length) {
  const layers = range(data.similarity[0][1].length - 1); // with a source, the encoder's
  fill("similarity", ["word", "embedding", ...layers.map(String)], data.similarity.map(([word, cosines]) => [
    cell(isolated(word)),
    ...cosines.map((cosine) => cell(cosine.toFixed(3), "shaded", Math.max(0, cosine))),
  ]));
}

readAddress();
addEventListener("hashchange", () => {
  readAddress();
  writeAddress(); // so that a number out of range does not stay there
});
addEventListener("pageshow", () => choose({})); // by then a browser has put its own idea of the menus back
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape") return;
  isHeld = false;
  writeAddress();
});
// Whatever gets the focus must stop below the controls.
const controls = document.querySelector("nav");
document.querySelector("main").addEventListener("focusin", ({ target }) => {
  const covered = controls.getBoundingClientRect().bottom - target.getBoundingClientRect().top;
  if (covered > 0 && target.matches(":focus-visible")) scrollBy(0, -covered - 8);
});
