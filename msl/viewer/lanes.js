// A figure with a band of lanes for each rank. Paint is in attributes, so that a saved copy has it.

const READABLE_LANE = 17;
const READABLE_PACKED_LANE = 14;
const RULER_HEIGHT = 22;
const STEP_FONT = { "font-size": 11, "text-anchor": "middle", "font-family": "Menlo, Consolas, Liberation Mono, monospace" };
const LINES = {
  message: { stroke: "#7d8898", "stroke-width": 1.1 },
  wait: { stroke: "#8a4fa8", "stroke-width": 1.2, "stroke-dasharray": "4 3" },
  signal: { stroke: "#0072b2", "stroke-width": 1.2, "stroke-dasharray": "6 3" },
  packet: { stroke: "#008a64", "stroke-width": 1.1, "stroke-dasharray": "9 2" },
  semaphore: { stroke: "#b57a00", "stroke-width": 1.2, "stroke-dasharray": "6 2 1 2" },
  barrier: { stroke: "#b0558a", "stroke-width": 1.4, "stroke-dasharray": "2 2" },
  chosen: { stroke: INK, "stroke-width": 1.9 },
  detour: { stroke: INK, "stroke-width": 1.9, "stroke-dasharray": "1 4", "stroke-linecap": "round" },
  fault: { stroke: FAULT, "stroke-width": 2.2 },
};

function arrow(path, kind) {
  return svg("path", { d: path, fill: "none", class: kind, "marker-end": `url(#${kind}-head)`, ...LINES[kind] });
}

// Between the sides of two boxes that face each other, over any boxes that lie between.
function curve(from, to) {
  const isBack = to.x + to.width < from.x; // only in a cycle
  const [x1, x2] = isBack ? [from.x, to.x + to.width + 1] : [from.x + from.width, to.x - 1];
  const [y1, y2] = [from.y + from.height / 2, to.y + to.height / 2];
  const reach = clamp(Math.abs(x2 - x1) * 0.55, 9, 90) * (isBack ? -1 : 1);
  const lift = y1 === y2 && Math.abs(x2 - x1) > from.width + 20 ? from.height * 0.95 : 0;
  const points = [x1 + reach, y1 - lift, x2 - reach, y2 - lift, x2, y2].map((n) => n.toFixed(1));
  return `M${x1.toFixed(1)} ${y1.toFixed(1)}C${points.join(" ")}`;
}

const swatch = (paint) => svg("rect", { x: 4, y: -6, width: 18, height: 12, rx: 3, ...paint });

// Gives each span the first lane that is free by then, and returns the number of lanes.
function pack(spans) {
  const ends = [];
  for (const span of [...spans].sort((a, b) => a.start - b.start)) {
    const free = ends.findIndex((end) => end <= span.start);
    span.lane = free < 0 ? ends.length : free;
    ends[span.lane] = span.end;
  }
  return ends.length;
}

// `layout` has the room in pixels, the zoom, and whether to pack a rank's steps into few lanes
// instead of giving one to each threadblock.
class Lanes {
  constructor(schedule, layout) {
    const labelsWidth = schedule.blocks.channel ? 176 : 98;
    Object.assign(this, { schedule, layout, gutter: layout.packed ? 92 : labelsWidth });
    this.bands = new Map();
    this.shapes = new Map();
    this.boxes = new Map();
    this.content = svg("g", { class: "content" });
    this.overlay = svg("g", { class: "overlay" });
    this.labels = svg("g", { class: "labels", "font-size": 11.5, fill: MUTED, "text-anchor": "end" });
    this.ruler = svg("g", { class: "ruler", "font-size": 11, fill: MUTED, "text-anchor": "middle" });
    this.head = svg("g", { class: "head" });
    this.svg = svg("svg", { "font-family": getComputedStyle(document.body).fontFamily, "font-size": 12, fill: INK, role: "img" });
  }

  // Finds a lane for each span of {block, start, end}. ELSEWHERE stands for all blocks not drawn.
  arrange(blocks, spans) {
    for (const block of blocks) {
      if (!this.bandOf(block)) this.bands.set(this.rankOf(block), { blocks: [], spans: [] });
      this.bandOf(block).blocks.push(block);
    }
    for (const span of spans) {
      span.lane = 0;
      this.bandOf(span.block).spans.push(span);
    }
    for (const [rank, band] of this.bands) {
      if (!this.layout.packed) for (const span of band.spans) span.lane = band.blocks.indexOf(span.block);
      band.lanes = this.layout.packed && rank !== ELSEWHERE ? Math.max(1, pack(band.spans)) : band.blocks.length;
    }
  }

  rankOf(block) { return this.schedule.blocks.rank[block] ?? ELSEWHERE; }
  bandOf(block) { return this.bands.get(this.rankOf(block)); }

  // Draws everything but the steps. `legend` is a list of [mark, words]. Zooming in stops making
  // lanes higher at `highestLane`.
  frame(title, width, legend, highestLane) {
    const { gutter, layout } = this;
    this.width = Math.max(gutter + width, layout.width);
    this.drawHead(title, legend);
    const lanes = [...this.bands.values()].reduce((sum, band) => sum + band.lanes, 0);
    const padding = layout.packed ? 4 : 8;
    const fitting = Math.floor((layout.height - this.top - 12 - this.bands.size * padding) / lanes * 2) / 2;
    const unzoomed = clamp(fitting, layout.packed ? READABLE_PACKED_LANE : READABLE_LANE, 64);
    this.laneHeight = clamp(unzoomed * layout.zoom, 3, Math.max(unzoomed, highestLane));
    const bands = svg("g");
    let y = this.top;
    for (const [rank, band] of this.bands) {
      const height = Math.max(READABLE_LANE, band.lanes * this.laneHeight + padding);
      const stripe = { y, height, fill: bands.childElementCount % 2 ? "#fff" : "#f4f6f9" };
      band.top = y + (height - band.lanes * this.laneHeight) / 2;
      bands.append(svg("rect", { width: this.width, ...stripe }));
      this.labels.append(svg("rect", { width: gutter - 6, ...stripe }));
      this.name(rank, band);
      y += height;
    }
    this.bottom = y;
    const [wide, high] = [Math.floor(this.width), y + 12];
    const heads = Object.entries(LINES).map(([kind, { stroke }]) => {
      const size = kind === "fault" ? 11 : 7.5;
      const shape = { viewBox: "0 0 8 8", refX: 6.5, refY: 4, markerWidth: size, markerHeight: size };
      const marker = { id: `${kind}-head`, orient: "auto", markerUnits: "userSpaceOnUse", ...shape };
      return svg("marker", marker, svg("path", { d: "M0 .6L8 4L0 7.4z", fill: stroke }));
    });
    this.grid = svg("g");
    fill(this.svg, { width: wide, height: high, viewBox: `0 0 ${wide} ${high}`, "aria-label": title }, [
      svg("defs", {}, heads),
      svg("rect", { width: wide, height: high, fill: "#fff" }),
      [bands, this.grid, this.content, this.overlay, this.ruler, this.labels, this.head],
    ]);
  }

  // The title, what is wrong with the file, the legend and the headings of the columns.
  drawHead(title, legend) {
    const { gutter, layout, schedule: { status } } = this;
    const heading = paragraph(title, 20, 25, layout.width - 40, { "font-weight": 600 });
    let y = 25 + heading.childElementCount * LINE_HEIGHT;
    const caveat = status.codes && paragraph(status.codes, 20, y, layout.width - 40, { fill: LEVEL_COLOURS[status.level] });
    if (caveat) y += caveat.childElementCount * LINE_HEIGHT;
    const key = fill(this.legend([...legend, ...faultLegend(this.schedule)], y + 4), {}, [caveat]);
    const rulerTop = this.top - RULER_HEIGHT;
    // It stops short of the lanes, as a fault's number stands out above the first.
    const paper = { y: rulerTop, height: RULER_HEIGHT - 4, fill: "#fff" };
    const columns = !layout.packed && this.cells(this.schedule.blocks.channel ? ["tb", "ch", "from", "to"] : ["tb"], this.top - 7);
    fill(this.head, {}, [
      svg("rect", { width: this.width, height: rulerTop + 1, fill: "#fff" }),
      svg("rect", { ...paper, width: gutter - 6 }),
      heading,
      key,
      svg("g", { class: "columns", "font-size": 11.5, fill: MUTED, "text-anchor": "end" }, columns),
    ]);
    this.ruler.append(svg("rect", { ...paper, width: this.width }));
  }

  // How much of the pane's top is kept for the head. In a low pane, only the ruler is.
  get covered() { return this.top < this.layout.height / 3 ? this.top : RULER_HEIGHT; }

  // Keeps the head, the ruler and each rank's name in sight when the pane is scrolled this far.
  pin(left, top) {
    const down = Math.max(0, top + this.covered - this.top);
    this.labels.setAttribute("transform", `translate(${left} 0)`);
    this.ruler.setAttribute("transform", `translate(0 ${down})`);
    this.head.setAttribute("transform", `translate(${left} ${down})`);
    for (const { name, nameY, top: first, lanes } of this.bands.values()) {
      name.setAttribute("y", clamp(this.top + down + 13, nameY, first + lanes * this.laneHeight - 4));
    }
  }

  legend(entries, firstRow) {
    const group = svg("g", { class: "legend", fill: MUTED });
    let [x, y] = [16, firstRow];
    for (const [mark, words] of entries) {
      const width = 48 + words.length * 5.8;
      if (x > 16 && x + width > this.layout.width) [x, y] = [16, y + 20];
      group.append(svg("g", { transform: `translate(${Math.round(x)} ${y})` }, mark, text(words, mark ? 29 : 4, 4)));
      x += width;
    }
    this.top = y + (this.layout.packed ? 34 : 38);
    return group;
  }

  name(rank, band) {
    const { id, channel, from, to } = this.schedule.blocks;
    const middle = (lane) => band.top + (lane + 0.5) * this.laneHeight + 4;
    const bold = { "text-anchor": "start", "font-size": 12, "font-weight": 600, fill: INK };
    const isCentred = this.layout.packed && band.lanes * this.laneHeight < 100;
    band.nameY = middle(isCentred ? (band.lanes - 1) / 2 : 0);
    band.name = text(rank === ELSEWHERE ? "other ranks" : `rank ${rank}`, 12, band.nameY, bold);
    this.labels.append(band.name);
    if (rank === ELSEWHERE || this.layout.packed || this.laneHeight < 11) return;
    const peer = (number) => (number === NOBODY ? "–" : number);
    const words = (b) => (channel ? [id[b], channel[b], peer(from[b]), peer(to[b])] : [id[b]]);
    fill(this.labels, {}, band.blocks.map((block, lane) => this.cells(words(block), middle(lane))));
  }

  cells(words, y) {
    return words.map((word, n) => text(word, [86, 107, 140, 164][n], y));
  }

  boxOf(span, x, width, tallest) {
    const lane = this.laneHeight;
    const height = Math.min(lane - (lane < READABLE_LANE ? 1.5 : 3), Math.max(14, lane * 0.72), tallest);
    return { x, y: this.bandOf(span.block).top + span.lane * lane + (lane - height) / 2, width, height };
  }

  // The lane of a threadblock, or when packed those of its rank; null if it is not drawn.
  stripOf(block) {
    const band = this.bandOf(block);
    const lane = band?.blocks.indexOf(block) ?? -1;
    if (lane < 0) return null;
    const [first, lanes] = this.layout.packed ? [0, band.lanes] : [lane, 1];
    const across = { x: this.gutter, width: this.width - this.gutter - 4 };
    return { ...across, y: band.top + first * this.laneHeight, height: lanes * this.laneHeight };
  }

  rail(block, x1, x2) {
    const { y, height } = this.stripOf(block);
    return !this.layout.packed && svg("line", { x1, x2, y1: y + height / 2, y2: y + height / 2, stroke: "#c5ccd6" });
  }

  // A step can have a shape in each loop iteration; lines are drawn to the first.
  addStep(step, box, shape) {
    if (!this.boxes.has(step)) this.boxes.set(step, box);
    if (!this.shapes.has(step)) this.shapes.set(step, []);
    this.shapes.get(step).push(shape);
    this.content.append(shape);
  }

  join(from, to, kind) {
    const [a, b] = [this.boxes.get(from), this.boxes.get(to)];
    return a && b ? arrow(curve(a, b), kind) : null;
  }

  familiesOf(steps) {
    const used = new Set(steps.map((step) => this.schedule.family(step)));
    const families = Object.values(FAMILIES).filter((family) => used.has(family));
    return families.map(({ name, fill, stroke }) => [swatch({ fill, stroke }), name]);
  }
}
