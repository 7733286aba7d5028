// Draws the selection and the verifier's faults over a figure.

// `selection` has one of `step`, `node` and `finding`, or nothing.
function highlight(figure, selection) {
  const { schedule } = figure;
  const lit = litBy(schedule, selection);
  const copies = lit.steps.flatMap((step) => figure.shapes.get(step) ?? []).map((shape) => shape.cloneNode(true));
  const chosen = selection.step ?? schedule.stepOfNode[selection.node];
  const faults = selection.finding ? [selection.finding] : schedule.faults;
  figure.content.setAttribute("opacity", copies.length ? lit.fading : 1);
  show(
    figure.overlay,
    svg("g", { class: "lines", "pointer-events": "none" }, lit.lines.map((line) => figure.join(...line))),
    svg("g", { class: "lit" }, copies),
    svg("g", { class: "marks", "pointer-events": "none" }, faults.map((f) => marksOf(figure, f)), ring(figure, chosen, INK)),
  );
}

function litBy(schedule, { step, node, finding }) {
  if (node !== undefined) {
    const { steps, hops } = schedule.route(node);
    return { steps, lines: hops.map((hop) => [...hop, schedule.isDetour(...hop) ? "detour" : "chosen"]), fading: 0.3 };
  }
  if (step !== undefined) {
    const lines = schedule.edgesOf(step).map(({ source, target, kind }) => [source, target, kind === "message" ? "chosen" : kind]);
    return { steps: [...new Set([step, ...lines.flatMap(([from, to]) => [from, to])])], lines, fading: 0.55 };
  }
  return { steps: finding?.steps ?? [], lines: [], fading: 0.5 };
}

// The legend's entries for the marks that this file's faults leave on a figure.
function faultLegend({ faults }) {
  return [
    faults.some((fault) => fault.steps.length + fault.places.length > 0) && [swatch({ fill: "none", ...LINES.fault }), "at fault"],
    faults.some((fault) => fault.isCycle) && [arrow("M2 0H24", "fault"), "is blocked by"],
    faults.some((fault) => fault.code === "race") && [zigzag(2, 0, 24, 0), "race"],
  ].filter(Boolean);
}

function ring(figure, step, stroke) {
  const box = figure.boxes.get(step);
  if (!box) return null;
  const around = { x: box.x - 2, y: box.y - 2, width: box.width + 4, height: box.height + 4, rx: 5.5 };
  return svg("rect", { ...around, fill: "none", stroke, "stroke-width": 2.2, "data-ring": step });
}

function marksOf(figure, finding) {
  const boxes = finding.steps.map((step) => figure.boxes.get(step));
  const pairs = boxes.map((box, n) => [box, boxes[(n + 1) % boxes.length]]);
  const links = (finding.isCycle ? pairs : pairs.slice(0, -1)).filter(([a, b]) => a && b && a !== b);
  const strips = figure.schedule.blocksOf(finding).map((block) => figure.stripOf(block));
  const stroke = finding.level === "fault" ? FAULT : LEVEL_COLOURS[finding.level];
  const clash = (a, b) => {
    const [upper, lower] = a.y <= b.y ? [a, b] : [b, a];
    return zigzag(upper.x + upper.width / 2, upper.y + upper.height + 2, lower.x + lower.width / 2, lower.y - 2);
  };
  return svg(
    "g",
    { class: "finding" },
    strips.map((strip) => strip && svg("rect", { ...strip, rx: 5, fill: "none", ...LINES.fault, stroke, class: "strip" })),
    links.map(([a, b]) => (finding.isCycle ? arrow(blockedBy(a, b), "fault") : clash(a, b))),
    finding.steps.map((step) => ring(figure, step, stroke)),
    boxes.map((box, n) => box && badge(box, boxes.length > 1 ? n + 1 : "!")),
  );
}

// Arrows down bow to the left and arrows up to the right, so that a cycle reads as a loop.
function blockedBy(from, to) {
  const way = to.y > from.y ? -1 : 1;
  const side = (box) => box.x + box.width / 2 + way * (box.width / 2 + 3);
  const [y1, y2] = [from.y + from.height * (0.5 - way * 0.2), to.y + to.height * (0.5 + way * 0.1)];
  const bow = Math.max(way * side(from), way * side(to)) * way + way * clamp(Math.abs(y2 - y1) * 0.3, 30, way > 0 ? 90 : 44);
  return `M${side(from)} ${y1}C${bow} ${y1} ${bow} ${y2} ${side(to)} ${y2}`;
}

function zigzag(x1, y1, x2, y2) {
  const [dx, dy] = [x2 - x1, y2 - y1];
  const length = Math.hypot(dx, dy) || 1;
  const count = clamp(Math.round(length / 4.5), 2, 400);
  const points = range(count + 1).map((n) => {
    const swing = n % count ? (n % 2 ? 3 : -3) / length : 0;
    return `${(x1 + (dx * n) / count - dy * swing).toFixed(1)},${(y1 + (dy * n) / count + dx * swing).toFixed(1)}`;
  });
  return svg("polyline", { points: points.join(" "), fill: "none", class: "clash", ...LINES.fault, "stroke-width": 1.7 });
}

function badge(box, words) {
  const [x, y] = [box.x + box.width - 1, box.y - 1];
  const font = { fill: "#fff", "font-size": 10.5, "font-weight": 700, "text-anchor": "middle" };
  return [svg("circle", { cx: x, cy: y, r: 9, fill: FAULT, stroke: "#fff", "stroke-width": 1.5 }), text(words, x, y + 3.7, font)];
}
