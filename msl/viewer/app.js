// The page's state, and the controls that change it.

const VIEWS = [
  { id: "schedule", name: "Schedule", draw: drawGraph },
  { id: "timeline", name: "Timeline", draw: drawTimeline },
  { id: "links", name: "Link load" },
  { id: "sizes", name: "Time against size" },
];

class App {
  constructor(records) {
    this.schedules = records.map((record) => new Schedule(record));
    this.view = VIEWS[0];
    const pane = byId("figure");
    pane.addEventListener("click", ({ target }) => {
      const step = target.closest("[data-step]")?.dataset.step;
      if (this.figure && target !== pane) this.select(step === undefined ? {} : { step: Number(step) });
    });
    pane.addEventListener("scroll", () => this.pinLabels());
    byId("ranks").addEventListener("input", () => this.drawFigure());
    for (const id of ["channel", "rows"]) byId(id).addEventListener("change", () => this.drawFigure());
    byId("zoom-in").addEventListener("click", () => this.zoomBy(1.5));
    byId("zoom-out").addEventListener("click", () => this.zoomBy(1 / 1.5));
    byId("save").addEventListener("click", () => this.save());
    document.addEventListener("keydown", (event) => this.press(event));
    window.addEventListener("resize", () => {
      clearTimeout(this.resizing);
      this.resizing = setTimeout(() => this.drawFigure(), 150);
    });
    this.openFile(0);
  }

  views() {
    const has = ({ id }) => id === "schedule" || (id === "timeline" ? this.schedule.timeline : byId(`${id}-${this.number}`));
    return VIEWS.filter(has);
  }

  openFile(number) {
    const schedule = this.schedules[number];
    const { name, program, facts, faults, target, ranks, rankCount } = schedule;
    Object.assign(this, { number, schedule, selection: faults.length ? { finding: faults[0] } : {} });
    this.inspector = new Inspector(schedule, (selection) => this.select(selection));
    tabs("files", this.schedules.map((each) => each.name), number, (n) => this.openFile(n));
    byId("files").hidden = this.schedules.length === 1;
    show(byId("title"), program);
    show(byId("verdict"), `${faults.length ? plural(faults.length, "fault") : "verified"} on ${target}`);
    byId("verdict").classList.toggle("fault", faults.length > 0);
    const part = ranks.length < rankCount && `this page holds ranks ${spans(runsOf(ranks))}`;
    show(byId("facts"), [name !== program && name, ...facts, part].filter(Boolean).join(" · "));
    show(byId("summary"), schedule.summary);
    const channels = [...new Set(schedule.blocks.channel)].sort((a, b) => a - b);
    show(byId("channel"), ["all", ...channels].map((channel) => html("option", {}, String(channel))));
    byId("ranks").value = "";
    byId("rows").value = !faults.length && fitsOnlyPacked(schedule, 1.3 * window.innerHeight) ? "ranks" : "threadblocks";
    this.inspector.draw(this.selection);
    this.openView(this.views().includes(this.view) ? this.view : VIEWS[0]);
  }

  openView(view) {
    const views = this.views();
    Object.assign(this, { view, zoom: 1 });
    tabs("views", views.map((each) => each.name), views.indexOf(view), (n) => this.openView(views[n]));
    byId("side").hidden = byId("filters").hidden = !view.draw;
    byId("figure").classList.toggle("fixed", !view.draw);
    this.drawFigure();
    byId("figure").scrollTo(0, 0);
    this.reveal();
  }

  drawFigure() {
    const pane = byId("figure");
    this.figure = null;
    if (!this.view.draw) return show(pane, byId(`${this.view.id}-${this.number}`).content.cloneNode(true));
    const blocks = this.chosenBlocks();
    if (!blocks.length) return show(pane, note("No threadblock on this page is of these ranks and this channel."));
    // The margin leaves room for a scroll bar.
    const room = { width: Math.max(480, pane.offsetWidth - 16), height: pane.offsetHeight - 16 };
    this.figure = this.view.draw(this.schedule, blocks, { ...room, zoom: this.zoom, packed: byId("rows").value === "ranks" });
    highlight(this.figure, this.selection);
    show(pane, this.figure.svg);
    this.pinLabels();
  }

  chosenBlocks() {
    const { rank, channel } = this.schedule.blocks;
    const words = byId("ranks").value.split(",").filter((word) => word.trim());
    const runs = words.map((word) => word.match(/^\s*(\d+)\s*(?:-\s*(\d+)\s*)?$/));
    const isValid = runs.every(Boolean);
    byId("ranks").setAttribute("aria-invalid", !isValid);
    const hasRank = (r) => !isValid || !runs.length || runs.some(([, low, high]) => r >= Number(low) && r <= Number(high ?? low));
    const hasChannel = (c) => ["all", String(c)].includes(byId("channel").value);
    return range(rank.length).filter((block) => hasRank(rank[block]) && hasChannel(channel[block]));
  }

  select(selection) {
    const focused = document.activeElement;
    this.selection = selection;
    this.inspector.draw(selection);
    // The panel was drawn anew, which must not cost a keyboard user their place.
    if (!focused.isConnected) (byId(focused.id) ?? byId("figure")).focus({ preventScroll: true });
    byId("side").scrollTo(0, 0);
    if (!this.figure) return;
    highlight(this.figure, selection);
    this.reveal();
  }

  // Scrolls to the selection, unless some of it is in sight.
  reveal() {
    if (!this.figure) return;
    const pane = byId("figure");
    const steps = this.selection.step === undefined ? litBy(this.schedule, this.selection).steps : [this.selection.step];
    const lanes = this.selection.finding ? this.schedule.blocksOf(this.selection.finding) : [];
    const boxes = [
      ...steps.map((step) => this.figure.boxes.get(step)),
      ...lanes.map((block) => this.figure.stripOf(block)),
    ].filter(Boolean);
    const inColumns = ({ x }) => x >= pane.scrollLeft + this.figure.gutter && x + 30 <= pane.scrollLeft + pane.clientWidth;
    const inRows = ({ y, height }) => y >= pane.scrollTop && y + height <= pane.scrollTop + pane.clientHeight;
    if (!boxes.length || boxes.some((box) => inColumns(box) && inRows(box))) return;
    if (!inColumns(boxes[0])) pane.scrollLeft = boxes[0].x - (this.figure.gutter + pane.clientWidth) / 2;
    if (!inRows(boxes[0])) pane.scrollTop = boxes[0].y - pane.clientHeight / 2;
  }

  pinLabels() {
    this.figure?.labels.setAttribute("transform", `translate(${byId("figure").scrollLeft} 0)`);
  }

  zoomBy(factor) {
    const pane = byId("figure");
    const zoom = clamp(this.zoom * factor, 0.08, 60);
    const left = (pane.scrollLeft * zoom) / this.zoom;
    this.zoom = zoom;
    this.drawFigure();
    pane.scrollLeft = left;
    this.reveal();
  }

  save() {
    const picture = byId("figure").querySelector("svg");
    if (picture) saveSvg(picture, `${this.schedule.program.replace(/[^\w-]+/g, "_").slice(0, 80)}-${this.view.id}.svg`);
  }

  press(event) {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
    const view = /^[1-9]$/.test(key) && this.views()[key - 1];
    const factor = this.figure && { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[key];
    const selection = this.figure && selectionAfter(key, this.figure, this.selection);
    if (view) this.openView(view);
    else if (factor) this.zoomBy(factor);
    else if (selection) this.select(selection);
    else return;
    event.preventDefault();
  }
}

function tabs(id, names, current, open) {
  const hadFocus = byId(id).contains(document.activeElement);
  show(byId(id), names.map((name, n) => html("button", { "aria-current": n === current, click: () => open(n) }, name)));
  if (hadFocus) byId(id).children[current].focus();
}

new App(JSON.parse(byId("data").textContent).files);
