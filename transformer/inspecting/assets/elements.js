// The page's data, and the elements that show it. Text from the model or the user reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const range = (count) => [...Array(count).keys()];

// An array is a function from its leading indices to a row along its last axis.
function unpack([shape, type, encoded]) {
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i); // several times as fast as Uint8Array.from
  const values = new { "<f4": Float32Array, "<i4": Int32Array, "<u2": Uint16Array }[type](bytes.buffer);
  const row = (...index) => {
    const start = index.reduce((offset, i, axis) => (offset + i) * shape[axis + 1], 0);
    return values.subarray(start, start + shape.at(-1));
  };
  return Object.assign(row, { shape });
}

const arrays = data.arrays.map(unpack);
const [depth, length] = [data.layers.length, data.ids.length];

// One query's attention weight for each key, or null where the mask hides that key.
function weightsOf({ slots, weights, unit }, head, query) {
  const stored = arrays[weights](head);
  return Array.from(arrays[slots](query), (slot) => (slot < 0 ? null : stored[slot] * unit));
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
const bar = (share) => cell(share.toFixed(3), "bar", share);

function vector(values, { size, digits }, shown = values.length) {
  if (size === 1) return cell(fixed(values[0], 3, 6));
  const numbers = [...values].slice(0, shown).map((value) => fixed(value, digits, digits + 4));
  return cell(numbers.join(" ") + (size > numbers.length ? " …" : ""), "vector");
}

// A title takes the class of its column, so that on a phone both wrap alike.
function fill(id, header, rows, footer = []) {
  const kindOf = (column) => ["vector", "guess"].find((kind) => rows[0]?.[column].classList.contains(kind));
  const titles = header.map((title, column) => make("th", title, kindOf(column)));
  const groups = [["thead", header.length ? [titles] : []], ["tbody", rows], ["tfoot", footer]];
  byId(id).replaceChildren(...groups.filter(([, lines]) => lines.length).map(([tag, lines]) =>
    make(tag, lines.map((cells) => make("tr", cells)))));
}

// Unlike scrollIntoView, this never moves the page.
function reveal(element) {
  const box = element.closest(".scroll, #tokens");
  const [inner, outer] = [element, box].map((each) => each.getBoundingClientRect());
  const [top, bottom] = ["thead", "tfoot"].map((tag) => box.querySelector(tag)?.offsetHeight ?? 0); // these stay put
  if (box.matches("#tokens, .keys") && (inner.top < outer.top + top || inner.bottom > outer.bottom - bottom)) {
    box.scrollTop += inner.top - outer.top - top - (outer.height - top - bottom - inner.height) / 2;
  }
  const labels = box.id === "tokens" ? 0 : 60;
  if (!box.matches(".keys") && (inner.left < outer.left + labels || inner.right > outer.right)) {
    box.scrollLeft += inner.left - outer.left - (outer.width - inner.width) / 2;
  }
}
