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
    pane.addEventListener("scroll", () => this.pin());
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
    const { name, program, facts, faults, status, ranks, rankCount } = schedule;
    Object.assign(this, { number, schedule, selection: faults.length ? { finding: faults[0] } : {} });
    this.inspector = new Inspector(schedule, (selection) => this.select(selection));
    tabs("files", this.schedules.map(fileTab), number, (n) => this.openFile(n));
    byId("files").hidden = this.schedules.length === 1;
    show(byId("title"), program);
    show(byId("status"), status.headline);
    byId("status").className = status.level;
    const part = ranks.length < rankCount && `this page holds ranks ${spans(runsOf(ranks))}`;
    show(byId("facts"), [name !== program && name, ...facts, part].filter(Boolean).join(" · "));
    show(byId("summary"), schedule.summary);
    const channels = [...new Set(schedule.blocks.channel)].sort((a, b) => a - b);
    show(byId("channel"), ["all", ...channels].map((channel) => html("option", {}, String(channel))));
    byId("channel").parentNode.hidden = !schedule.blocks.channel;
    byId("ranks").value = "";
    byId("rows").value = !faults.length && isWorthPacking(schedule, 1.3 * window.innerHeight) ? "ranks" : "threadblocks";
    this.inspector.draw(this.selection);
    this.openView(this.views().includes(this.view) ? this.view : VIEWS[0]);
  }

  openView(view) {
    const views = this.views();
    Object.assign(this, { view, zoom: 1 });
    tabs("views", views.map((each) => each.name), views.indexOf(view), (n) => this.openView(views[n]));
    byId("side").hidden = byId("filters").hidden = !view.draw;
    byId("figure").classList.toggle("fixed", !view.draw);
    this.drawConcerns();
    this.drawFigure();
    byId("figure").scrollTo(0, 0);
    this.reveal();
  }

  // The numbers of the files that the view shows, the open one first.
  filesInView() {
    return [...new Set([this.number, ...(this.view.id === "sizes" ? this.schedule.compared : [])])];
  }

  drawConcerns() {
    const numbers = this.filesInView();
    const row = (number, finding) => {
      const open = () => {
        if (number !== this.number) this.openFile(number);
        if (!this.view.draw) this.openView(VIEWS[0]);
        this.select({ finding });
      };
      const file = numbers.length > 1 && `${this.schedules[number].name}: `;
      return html("button", { class: finding.level, click: open }, file, html("code", {}, labelOf(finding)), ` ${finding.message}`);
    };
    const rowsOf = (level) => numbers.map((number) => {
      return this.schedules[number].concerns.filter((finding) => finding.level === level).map((finding) => row(number, finding));
    });
    show(byId("concerns"), rowsOf("fault"), rowsOf("warning"));
  }

  drawFigure() {
    const pane = byId("figure");
    this.figure = null;
    if (!this.view.draw) return show(pane, byId(`${this.view.id}-${this.number}`).content.cloneNode(true));
    const blocks = this.chosenBlocks();
    if (!blocks.length) {
      this.dropHiddenSelection();
      return show(pane, note("No threadblock on this page is of these ranks and this channel."));
    }
    // The margin leaves room for a scroll bar.
    const room = { width: Math.max(480, pane.offsetWidth - 16), height: pane.offsetHeight - 16 };
    this.figure = this.view.draw(this.schedule, blocks, { ...room, zoom: this.zoom, packed: byId("rows").value === "ranks" });
    this.dropHiddenSelection();
    highlight(this.figure, this.selection);
    show(pane, this.figure.svg);
    this.pin();
  }

  dropHiddenSelection() {
    if (this.selection.step === undefined || this.figure?.boxes.has(this.selection.step)) return;
    this.selection = {};
    this.inspector.draw(this.selection);
  }

  // Widens the filters, and if need be leaves the timeline, so that a selection is in the figure.
  uncover({ step, finding }) {
    const { schedule } = this;
    const steps = (finding?.steps ?? [step]).filter((each) => each >= 0);
    const needed = [...steps.map((each) => schedule.blockOf[each]), ...(finding ? schedule.blocksOf(finding) : [])];
    const { hasRank, hasChannel } = this.filters();
    const ranks = [...new Set(needed.map((block) => schedule.blocks.rank[block]))].filter((rank) => !hasRank(rank));
    const isOffChannel = needed.some((block) => !hasChannel(schedule.blocks.channel?.[block]));
    if (ranks.length) byId("ranks").value += `,${ranks.join(",")}`;
    if (isOffChannel) byId("channel").value = "all";
    if (ranks.length || isOffChannel) this.drawFigure();
    if (steps.some((each) => !this.figure.boxes.has(each))) this.openView(VIEWS[0]);
  }

  filters() {
    const words = byId("ranks").value.split(",").filter((word) => word.trim());
    const runs = words.map((word) => word.match(/^\s*(\d+)\s*(?:-\s*(\d+)\s*)?$/));
    const isValid = runs.every(Boolean);
    byId("ranks").setAttribute("aria-invalid", !isValid);
    const hasRank = (r) => !isValid || !runs.length || runs.some(([, low, high]) => r >= Number(low) && r <= Number(high ?? low));
    const hasChannel = (c) => ["all", String(c)].includes(byId("channel").value);
    return { hasRank, hasChannel };
  }

  chosenBlocks() {
    const { rank, channel } = this.schedule.blocks;
    const { hasRank, hasChannel } = this.filters();
    return range(rank.length).filter((block) => hasRank(rank[block]) && hasChannel(channel?.[block]));
  }

  select(selection) {
    const focused = document.activeElement;
    this.uncover(selection);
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
    const inRows = ({ y, height }) => y >= pane.scrollTop + this.figure.covered && y + height <= pane.scrollTop + pane.clientHeight;
    if (!boxes.length || boxes.some((box) => inColumns(box) && inRows(box))) return;
    if (!inColumns(boxes[0])) pane.scrollLeft = boxes[0].x - (this.figure.gutter + pane.clientWidth) / 2;
    if (!inRows(boxes[0])) pane.scrollTop = boxes[0].y - (this.figure.covered + pane.clientHeight) / 2;
  }

  pin() {
    this.figure?.pin(byId("figure").scrollLeft, byId("figure").scrollTop);
  }

  // What is at the top left of the pane stays there.
  zoomBy(factor) {
    const pane = byId("figure");
    const zoom = clamp(this.zoom * factor, 0.08, 60);
    const left = (pane.scrollLeft * zoom) / this.zoom;
    const lanesHeight = () => (this.figure ? this.figure.bottom - this.figure.top : 1);
    const share = pane.scrollTop / lanesHeight();
    this.zoom = zoom;
    this.drawFigure();
    pane.scrollTo(left, share * lanesHeight());
    this.reveal();
  }

  save() {
    const picture = byId("figure").querySelector("svg");
    if (!picture) return;
    const caption = this.filesInView().flatMap((number) => captionOf(this.schedules[number]));
    this.figure?.pin(0, 0);
    saveSvg(picture, caption, `${this.schedule.program.replace(/[^\w-]+/g, "_").slice(0, 80)}-${this.view.id}.svg`);
    this.pin();
  }

  press(event) {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
    const view = /^[1-9]$/.test(key) && this.views()[key - 1];
    const factor = this.figure && { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[key];
    const selection = this.figure && selectionAfter(key, this.figure, this.selection);
    const help = byId("help");
    if (key === "?" || (key === "Escape" && help.open)) help.open = !help.open;
    else if (view) this.openView(view);
    else if (factor) this.zoomBy(factor);
    else if (selection) this.select(selection);
    else return;
    event.preventDefault();
  }
}

function fileTab({ name, status }) {
  return [name, status.codes && html("span", { class: `status ${status.level}` }, status.codes)];
}

function tabs(id, names, current, open) {
  const hadFocus = byId(id).contains(document.activeElement);
  show(byId(id), names.map((name, n) => html("button", { "aria-current": n === current, click: () => open(n) }, name)));
  if (hadFocus) byId(id).children[current].focus();
}

new App(JSON.parse(byId("data").textContent).files);
