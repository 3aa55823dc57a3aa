// A grid with a heat map for each head of each layer.
const DOT = 1.5; // the least width of a dot, in CSS pixels

// A browser that shrinks a picture drops whole columns, such as the first, where many heads put most of their weight.
// So a dot takes the largest weight of the block of tokens that it covers.
function draw(canvas, scores, head, pixels) {
  const [queries, keys] = arrays[scores.slots].shape;
  const [down, across] = [queries, keys].map((count) => Math.ceil((count * DOT) / Math.max(pixels, DOT)));
  const [height, width] = [Math.ceil(queries / down), Math.ceil(keys / across)];
  if (canvas.width === width && canvas.height === height) return;
  const largest = new Float32Array(width * height);
  const stored = arrays[scores.weights](head);
  for (let query = 0; query < queries; query++) {
    const slots = arrays[scores.slots](query);
    for (let key = 0; key < keys; key++) {
      const dot = Math.floor(query / down) * width + Math.floor(key / across);
      if (slots[key] >= 0) largest[dot] = Math.max(largest[dot], Math.abs(stored[slots[key]]));
    }
  }
  const image = new ImageData(width, height);
  const bytes = image.data;
  largest.forEach((weight, dot) => bytes.set([64, 128, 246, 255 * Math.sqrt(weight * scores.unit)], 4 * dot));
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

// `mixers` has one for each layer, and `pick` gets the layer and head of a button. It returns a function that marks one.
function headGrid(id, mixers, name, pick) {
  const columns = Math.max(...mixers.map(({ scores, heads }) => (scores ? heads : 1)));
  const buttonOf = (layer, head) => buttons[layer]?.[Math.min(head, buttons[layer].length - 1)];
  const painters = [];

  function button(content, title, layer, head) {
    const element = Object.assign(make("button", content), { title });
    element.onclick = () => pick(mixers[layer].scores ? { layer, head } : { layer });
    element.onkeydown = (event) => {
      const [down, across] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
      const next = buttonOf(layer + down, head + across);
      if (!next || event.altKey || event.metaKey) return;
      event.preventDefault();
      next.click();
      next.focus();
    };
    return element;
  }

  const buttons = mixers.map(({ scores, heads, title }, layer) => {
    if (!scores) return [button(`${title}: no attention weights`, `${name} ${layer}`, layer, 0)];
    return range(heads).map((head) => {
      const canvas = Object.assign(make("canvas"), { width: 0, height: 0 });
      painters.push((pixels) => draw(canvas, scores, head, pixels));
      return button(canvas, `${name} ${layer}, head ${head}`, layer, head);
    });
  });

  const grid = byId(id);
  grid.style.gridTemplateColumns = `20px repeat(${columns}, minmax(20px, ${painters.length ? "96px" : "1fr"}))`;
  if (painters.length) grid.append(make("span", "", "label"), ...range(columns).map((head) => make("span", String(head))));
  grid.append(...buttons.flatMap((row, layer) => [make("span", String(layer), "label"), ...row]));
  const paint = () => {
    const pixels = grid.querySelector("canvas")?.clientWidth;
    painters.forEach((painter) => painter(pixels));
  };
  paint();
  addEventListener("resize", paint);

  return ({ layer, head }) => {
    const chosen = buttonOf(layer, head);
    for (const each of buttons.flat()) {
      each.setAttribute("aria-pressed", each === chosen);
      each.tabIndex = each === chosen ? 0 : -1;
    }
    if (chosen.querySelector("canvas")) reveal(chosen);
  };
}
