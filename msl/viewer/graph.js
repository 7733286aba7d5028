// The schedule view: each step stands to the right of all that it waits for.

function drawGraph(schedule, blocks, layout) {
  const figure = new Lanes(schedule, layout);
  const { column, awaited, stuck } = schedule.steps;
  const steps = blocks.flatMap((block) => schedule.stepsOf(block));
  const used = [...new Set(steps.map((step) => column[step]))].sort((a, b) => a - b);
  const placeOf = new Map(used.map((number, place) => [number, place]));
  const fitting = (layout.width - figure.gutter - 28) / Math.max(1, used.length);
  const pitch = clamp(fitting, 44, 210) * layout.zoom;
  const width = Math.min(pitch * 0.64, 112);
  const spans = steps.map((step) => ({ step, block: schedule.blockOf[step], start: column[step], end: column[step] + 1 }));
  figure.arrange(blocks, spans);
  const drawn = new Set(steps);
  const loose = steps.flatMap((step) => looseEnds(schedule, step, drawn));

  const sample = (kind) => arrow("M2 0H24", kind);
  const legend = [
    [steps.some((step) => drawn.has(schedule.steps.sender[step])), sample("message"), "message"],
    [steps.some((step) => awaited[step] >= 0), sample("wait"), "wait"],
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
  const longest = steps.reduce((most, step) => Math.max(most, operandOf(schedule, step).length), 0);
  for (const span of spans) {
    const box = figure.boxOf(span, left(span.step), width, 38);
    figure.addStep(span.step, box, stepShape(schedule, span.step, box, longest));
  }
  const edges = (step) => [figure.join(schedule.steps.sender[step], step, "message"), figure.join(awaited[step], step, "wait")];
  const ends = loose.map(({ step, way, isLost }) => {
    const box = figure.boxes.get(step);
    return stub(box.x + (way > 0 ? box.width : 0), box.y + box.height * (0.5 + way * 0.25), way, isLost);
  });
  fill(lines, {}, [steps.map(edges), ends]);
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

function operandOf(schedule, step) {
  const [buffer, offset] = schedule.place(step);
  const count = schedule.steps.moved[step];
  return schedule.kind(step).name === "nop" ? "" : `${buffer[0]}${offset}${count === 1 ? "" : `:${offset + count}`}`;
}

// Operands are written on all steps or on none, so it is the longest that has to fit.
function stepShape(schedule, step, box, longest) {
  const kind = schedule.kind(step);
  const { fill, stroke } = kind.family;
  const paint = schedule.steps.stuck[step] ? { ...STUCK, stroke } : { fill, stroke };
  const operand = operandOf(schedule, step);
  const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
  const fits = (letters, size) => letters * size * 0.6 <= box.width - 1 && box.height >= 10;
  let words = fits(4, 11) ? [text(kind.name, x, y + 3.5)] : [];
  if (operand && box.height >= 28 && fits(longest, 10) && words.length) {
    words = [text(kind.name, x, y - 2, { "font-weight": 600 }), text(operand, x, y + 10, { "font-size": 10 })];
  } else if (operand && fits(longest + 5, 11)) {
    words = [text(`${kind.name} ${operand}`, x, y + 3.5)];
  }
  return svg("g", { "data-step": step, ...STEP_FONT }, svg("rect", { ...box, rx: Math.min(4, box.height / 4), ...paint }), words);
}

// The messages of a step whose other end is not in the figure, or not in the file.
function looseEnds(schedule, step, drawn) {
  const { sender, receiver, moved } = schedule.steps;
  const kind = schedule.kind(step);
  return [[kind.receives, sender[step], -1], [kind.sends, receiver[step], 1]]
    .filter(([talks, other]) => talks && moved[step] > 0 && !drawn.has(other))
    .map(([, other, way]) => ({ step, way, isLost: other === NOBODY }));
}

function stub(x, y, way, isLost) {
  const end = isLost ? "m-3-3l6 6m0-6l-6 6" : `a2 2 0 1 0 ${4 * way} 0a2 2 0 1 0 ${-4 * way} 0`;
  const paint = isLost ? { stroke: FAULT, "stroke-width": 1.7 } : LINES.message;
  const d = `M${x.toFixed(1)} ${y.toFixed(1)}h${(isLost ? 11 : 5) * way}${end}`;
  return svg("path", { d, fill: "none", class: isLost ? "lost" : "loose", ...paint });
}
