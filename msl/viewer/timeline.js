// The timeline view: when each step is predicted to move data, and the critical path.

function drawTimeline(schedule, blocks, layout) {
  const line = schedule.timeline;
  const drawn = new Set(blocks);
  const spans = line.step.map((step, row) => {
    const block = drawn.has(schedule.blockOf[step]) ? schedule.blockOf[step] : ELSEWHERE;
    return { step, block, start: line.start[row], end: line.end[row] };
  });
  const own = spans.filter((span) => span.block !== ELSEWHERE);
  const critical = line.critical.map((row) => spans[row]);
  const away = critical.filter((span) => span.block === ELSEWHERE);
  const figure = new Lanes(schedule, layout);
  figure.arrange(away.length ? [...blocks, ELSEWHERE] : blocks, [...own, ...away]);
  const isWhole = line.shownIterations === line.iterations;
  const last = line.end.reduce((a, b) => Math.max(a, b), isWhole ? line.time : 0) || 1;
  const width = Math.max(200, layout.width - figure.gutter - 44) * layout.zoom;
  // A long launch would squeeze all else, so it gets a strip of fixed width and the axis starts after it.
  const first = line.start.reduce((a, b) => Math.min(a, b), last);
  const origin = first < last ? first : 0;
  const strip = origin > 0 ? 30 : 0;
  const x = (time) => figure.gutter + 12 + strip + ((time - origin) / (last - origin)) * (width - strip);
  const part = isWhole ? "" : `, the first ${line.shownIterations} of ${plural(line.iterations, "loop iteration")}`;
  figure.frame(`${schedule.shortName}: predicted ${formatTime(line.time, 3)} for ${line.call}${part}`, width + 44, [
    ...figure.familiesOf(own.map((span) => span.step)),
    [swatch({ fill: "none", ...LINES.chosen }), "critical path"],
    ...(layout.packed ? [] : [[svg("path", { d: "M3 0H23", stroke: "#c5ccd6" }), "waiting"]]),
  ], 28);

  const rough = ((last - origin) / width) * 90;
  const tick = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  for (let n = Math.ceil(origin / tick); n * tick <= last; n += 1) {
    const at = x(n * tick);
    const rule = { x1: at, x2: at, y1: figure.top - 3, y2: figure.bottom, stroke: "#dde2e9" };
    figure.grid.append(svg("line", rule));
    figure.ruler.append(text(formatTime(n * tick, 7), at, figure.top - 7));
  }
  if (strip) {
    const [left, high] = [figure.gutter + 12, figure.bottom - figure.top];
    const turn = `translate(${left + 16} ${figure.top + Math.min(high, layout.height - figure.top) / 2}) rotate(-90)`;
    const words = high > 190 ? `launch: ${formatTime(origin)}, not to scale` : "launch";
    figure.grid.append(svg("rect", { x: left, y: figure.top, width: 24, height: high, fill: "#e1e6ed" }));
    figure.ruler.append(text(words, 0, 0, { transform: turn }));
  }

  const boxOf = (span) => figure.boxOf(span, x(span.start), Math.max(1.5, x(span.end) - x(span.start)), 30);
  const busyUntil = new Map();
  for (const { block, end } of own) busyUntil.set(block, Math.max(busyUntil.get(block) ?? 0, end));
  fill(figure.content, {}, [...busyUntil].map(([block, time]) => figure.rail(block, x(origin), x(time))));
  for (const span of own) {
    const [step, box] = [span.step, boxOf(span)];
    const name = schedule.label(step);
    const { fill, stroke } = schedule.family(step);
    const fits = box.width > name.length * 6.6 + 6 && box.height >= 10;
    const words = fits && text(name, box.x + box.width / 2, box.y + box.height / 2 + 3.5);
    const bar = svg("rect", { ...box, rx: 2, fill, stroke, "stroke-width": 0.7 });
    figure.addStep(step, box, svg("g", { "data-step": step, ...STEP_FONT }, bar, words));
  }

  const path = critical.map(boxOf);
  const outlines = path.map((box) => svg("rect", { ...box, rx: 2 }));
  const hops = path.slice(1).map((to, n) => {
    const from = path[n];
    // Pipelined steps overlap, so a hop can leave before its own step has ended.
    const leavesAt = clamp(to.x, from.x, from.x + from.width);
    const [y1, y2] = to.y > from.y ? [from.y + from.height, to.y] : [from.y, to.y + to.height];
    const level = from.y + from.height / 2;
    return svg("line", { x1: leavesAt, x2: to.x, ...(to.y === from.y ? { y1: level, y2: level } : { y1, y2 }) });
  });
  const paint = { class: "critical", fill: "none", stroke: INK, "stroke-width": 1.6, "pointer-events": "none" };
  figure.content.append(svg("g", paint, outlines, hops));
  return figure;
}
