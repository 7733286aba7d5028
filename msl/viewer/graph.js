// The schedule view: each step stands to the right of all that it waits for.

function drawGraph(schedule, blocks, layout) {
  const figure = new Lanes(schedule, layout);
  const { column, stuck } = schedule.steps;
  const steps = blocks.flatMap((block) => schedule.stepsOf(block));
  const used = [...new Set(steps.map((step) => column[step]))].sort((a, b) => a - b);
  const placeOf = new Map(used.map((number, place) => [number, place]));
  const fitting = (layout.width - figure.gutter - 28) / Math.max(1, used.length);
  const longest = (words) => steps.reduce((length, step) => Math.max(length, words(step).length), 0);
  const letters = { label: Math.max(4, longest((step) => schedule.label(step))), operand: longest((step) => schedule.shortOperand(step)) };
  const narrowest = 11 * letters.label;
  const pitch = clamp(fitting, narrowest, Math.max(narrowest, 210)) * layout.zoom;
  const width = Math.min(pitch * 0.64, Math.max(112, 7 * letters.label));
  const spans = steps.map((step) => ({ step, block: schedule.blockOf[step], start: column[step], end: column[step] + 1 }));
  figure.arrange(blocks, spans);
  const drawn = new Set(steps);
  // A wait gets its entry in the legend even if a filter hides its source.
  const edges = steps.flatMap((step) => schedule.incoming[step]).filter((edge) => (joinsRanks(edge) ? drawn.has(edge.source) : edge.source >= 0));
  const loose = steps.flatMap((step) => looseEnds(schedule, step, drawn));

  const sample = (kind) => arrow("M2 0H24", kind);
  const legend = [
    ...Object.keys(EDGE_WORDS).map((kind) => [edges.some((edge) => edge.kind === kind), sample(kind), kind]),
    [loose.some((end) => !end.isLost), stub(6, 0, 1, false), "peer not drawn"],
    [loose.some((end) => end.isLost), stub(6, 0, 1, true), "no other end"],
    [steps.some((step) => stuck[step]), swatch(STUCK), "never runs"],
  ].flatMap(([isNeeded, ...entry]) => (isNeeded ? [entry] : []));
  const title = `${schedule.shortName}: steps in order of dependence`;
  figure.frame(title, used.length * pitch + 24, [...figure.familiesOf(steps), ...legend], 52);

  const left = (step) => figure.gutter + 14 + placeOf.get(column[step]) * pitch + (pitch - width) / 2;
  const rails = blocks.map((block) => {
    const own = schedule.stepsOf(block);
    return own.length > 1 && figure.rail(block, left(own[0]), left(own.at(-1)));
  });
  // Many lines are drawn faintly, so that the steps still stand out.
  const crowding = steps.length * Math.sqrt(blocks.length / Math.max(1, used.length));
  const lines = svg("g", { opacity: clamp(14 / Math.sqrt(crowding), 0.3, 1) });
  fill(figure.content, {}, [rails, lines]);
  for (const span of spans) {
    const box = figure.boxOf(span, left(span.step), width, 38);
    figure.addStep(span.step, box, stepShape(schedule, span.step, box, letters));
  }
  const ends = loose.map(({ step, way, isLost }) => {
    const box = figure.boxes.get(step);
    return stub(box.x + (way > 0 ? box.width : 0), box.y + box.height * (0.5 + way * 0.25), way, isLost);
  });
  fill(lines, {}, [edges.map(({ source, target, kind }) => figure.join(source, target, kind)), ends]);
  return figure;
}

// Whether a row for each threadblock is too high, and packing makes it fit or at least halves it.
function isWorthPacking(schedule, height) {
  const [inColumn, lanes] = [new Map(), new Map()];
  schedule.steps.column.forEach((column, step) => {
    const rank = schedule.rank(step);
    const count = (inColumn.get(`${rank} ${column}`) ?? 0) + 1;
    inColumn.set(`${rank} ${column}`, count);
    lanes.set(rank, Math.max(count, lanes.get(rank) ?? 0));
  });
  const packed = [...lanes.values()].reduce((sum, count) => sum + count, 0);
  const unpacked = schedule.blocks.id.length * READABLE_LANE;
  return unpacked > height && packed * READABLE_PACKED_LANE < Math.max(height, unpacked / 2);
}

const STUCK = { fill: "#fff", stroke: MUTED, "stroke-dasharray": "3 2" };

// Operands are written on all steps or on none, so `letters` has the lengths of the longest.
function stepShape(schedule, step, box, letters) {
  const label = schedule.label(step);
  const { fill, stroke } = schedule.family(step);
  const paint = schedule.steps.stuck[step] ? { ...STUCK, stroke } : { fill, stroke };
  const operand = schedule.shortOperand(step);
  const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
  const fits = (length, size) => length * size * 0.6 <= box.width - 1 && box.height >= 10;
  let words = fits(letters.label, 11) ? [text(label, x, y + 3.5)] : [];
  if (operand && box.height >= 28 && fits(letters.operand, 10) && words.length) {
    words = [text(label, x, y - 2, { "font-weight": 600 }), text(operand, x, y + 10, { "font-size": 10 })];
  } else if (operand && fits(letters.label + 1 + letters.operand, 11)) {
    words = [text(`${label} ${operand}`, x, y + 3.5)];
  }
  return svg("g", { "data-step": step, ...STEP_FONT }, svg("rect", { ...box, rx: Math.min(4, box.height / 4), ...paint }), words);
}

// The edges between ranks whose other end is not in the figure, or not in the file.
function looseEnds(schedule, step, drawn) {
  const sources = schedule.incoming[step].filter(joinsRanks).map((edge) => edge.source);
  const targets = schedule.outgoing[step].filter(joinsRanks).map((edge) => edge.target);
  return [[sources, -1], [targets, 1]]
    .filter(([others]) => others.some((other) => !drawn.has(other)))
    .map(([others, way]) => ({ step, way, isLost: others.includes(NOBODY) }));
}

function stub(x, y, way, isLost) {
  const end = isLost ? "m-3-3l6 6m0-6l-6 6" : `a2 2 0 1 0 ${4 * way} 0a2 2 0 1 0 ${-4 * way} 0`;
  const paint = isLost ? { stroke: FAULT, "stroke-width": 1.7 } : LINES.message;
  const d = `M${x.toFixed(1)} ${y.toFixed(1)}h${(isLost ? 11 : 5) * way}${end}`;
  return svg("path", { d, fill: "none", class: isLost ? "lost" : "loose", ...paint });
}
