// The steps of one token, in one layer and one head.

function explain(id, heading, { formula = [], notes }) {
  const lines = formula.length ? [make("p", formula.map((line) => make("code", line)), "formula")] : [];
  byId(id).replaceChildren(make("h3", heading), ...lines, ...(notes.length ? [make("p", notes.join(" "), "hint")] : []));
}

function showVectors(id, vectors, rowOf) {
  fill(id, [], vectors.map((each) => [make("th", each.title), vector(rowOf(arrays[each.array]), each)]));
}

// Self-attention, cross-attention or a recurrence. `pieces` are the tokens that it reads.
function showMixer(name, table, mixer, pieces, { layer, head: wanted, token }) {
  const head = Math.min(wanted, mixer.heads - 1);
  const of = (place) => (array) => array(place, Math.floor((head * array.shape[1]) / mixer.heads));
  const cells = (key) => [
    cell(isolated(pieces[key]), name === "self" && key === token ? "current" : ""),
    ...mixer.columns.map((column) => vector(of(key)(arrays[column.array]), column, 3)),
  ];
  explain(`${name}-about`, `${mixer.title} in layer ${layer}${mixer.heads ? `, head ${head}` : ""}`, mixer);
  showVectors(`${name}-inputs`, mixer.inputs, of(token));
  showVectors(`${name}-outputs`, mixer.outputs, of(token));
  byId(table).parentElement.hidden = !mixer.columns.length;
  byId(`${name}-summary`).hidden = !mixer.scores;
  if (mixer.scores) {
    showKeys(table, mixer.scores, head, token, cells);
    summarise(`${name}-summary`, mixer.scores, head, token, pieces);
  } else {
    byId(`${name}-summary`).replaceChildren();
    fill(table, ["token", ...mixer.columns.map(({ title }) => title)], range(token + 1).map(cells));
  }
  const followed = byId(table).querySelector(".current") ?? byId(table).querySelector(".heaviest");
  if (followed) reveal(followed.parentElement);
}

const sinkWeight = ({ sinks }, head, token) => (sinks ? arrays[sinks.weights](head)[token] : 0);

function showKeys(table, scores, head, token, cells) {
  const weights = weightsOf(scores, head, token);
  const [slots, largest] = [arrays[scores.slots](token), Math.max(...weights)];
  const rows = range(weights.length).filter((key) => weights[key] !== null).map((key) => {
    const [piece, keyVector, valueVector] = cells(key);
    const terms = scores.terms.map(({ array, factor }, i) =>
      cell(fixed(arrays[array](head)[slots[key]] * factor, i ? 3 : 2, 7)));
    const weight = bar(weights[key]);
    weight.classList.toggle("heaviest", weights[key] === largest);
    return [piece, keyVector, ...terms, weight, valueVector];
  });

  const footer = (name, score, weight) => [
    make("th", name), make("th", "", "vector"), ...scores.terms.slice(1).map(() => make("th")),
    make("th", score, "number"), weight, make("th", "", "vector"),
  ];
  const sink = sinkWeight(scores, head, token);
  const totals = [footer("total", "", make("th", weights.reduce((sum, weight) => sum + weight, sink).toFixed(3), "bar", 0))];
  if (scores.sinks) {
    totals.unshift(footer("sink", fixed(arrays[scores.sinks.scores]()[head], 3, 7), make("th", sink.toFixed(3), "bar", sink)));
  }
  fill(table, ["token", "key", ...scores.terms.map(({ title }) => title), "weight", "value"], rows, totals);
}

function summarise(id, scores, head, token, pieces) {
  const weights = weightsOf(scores, head, token);
  const seen = range(weights.length).filter((key) => weights[key] !== null);
  const named = seen.map((key) => [make("bdi", pieces[key], "piece"), weights[key]]);
  if (scores.sinks) named.push(["the sink", sinkWeight(scores, head, token)]);
  const heaviest = named.sort(([, a], [, b]) => b - a).slice(0, 3);
  byId(id).replaceChildren(
    `The mask hides ${weights.length - seen.length || "none"} of the ${weights.length} keys. Largest weights:`,
    ...heaviest.flatMap(([name, weight], rank) => [rank ? "\u2003" : " ", name, ` ${weight.toFixed(2)}`]),
  );
}

function showExperts(routing, token) {
  if (!routing) return fill("experts", [], []);
  const [experts, logits, weights] = ["experts", "logits", "weights"].map((name) => arrays[routing[name]](token));
  const rows = range(experts.length).map((i) => [cell(String(experts[i])), cell(fixed(logits[i], 3, 7)), bar(weights[i])]);
  if ("shared" in routing) rows.push([cell("shared"), cell(""), bar(arrays[routing.shared]()[token])]);
  fill("experts", ["expert", "router logit", "weight"], rows);
}

function showSteps(view) {
  const { layer, token } = view;
  const { mixer, cross, feedForward, stream, streamNotes } = data.layers[layer];
  const numbered = { "token embedding": ` of id ${data.ids[token]}`, "+ position": ` ${token}` };
  const embedding = data.embedding.map((step) => ({ ...step, title: step.title + (numbered[step.title] ?? "") }));
  byId("chosen").textContent = data.pieces[token];
  showVectors("embedding", embedding, (array) => array(token));
  showMixer("self", "keys", mixer, data.pieces, view);
  if (cross) showMixer("cross", "cross", cross, data.sourcePieces, view);
  explain("feed-forward", `${feedForward.title} in layer ${layer}`, feedForward);
  showExperts(feedForward.routing, token);
  explain("stream-about", "Residual stream", { notes: streamNotes });
  showVectors("stream", stream, (array) => array(token));
}

function showLayers({ layer, token }) {
  const norms = data.norms.map(({ array }) => range(depth).map((i) => arrays[array](i)[token]));
  const largest = norms.map((column) => Math.max(1e-9, ...column.filter(Number.isFinite)));
  const ranks = data.lens.length ? data.lens[0][0].map((_, rank) => (rank ? "" : "top predictions")) : [];
  fill("layers", ["layer", ...data.norms.map(({ title }) => title), ...ranks], range(depth).map((i) => [
    cell(String(i), i === layer ? "current" : ""),
    ...norms.map((column, n) => (Number.isNaN(column[i]) ? cell("") : cell(fixed(column[i], 2, 7), "bar", column[i] / largest[n]))),
    ...(data.lens[i]?.[token] ?? []).map(([piece, chance]) => cell([isolated(piece), ` ${percent(chance)}`], "guess bar", chance)),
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
