// The side panel: words for what is selected, the findings, and the chunks to choose from.

const LISTED_AT_ONCE = 500;
const MAX_CELLS = 256;

const capital = (words) => words[0].toUpperCase() + words.slice(1);
const note = (words) => html("p", { class: "note" }, words);

// A very long list grows on request, as drawing all of it would stall the page.
function listed(items, render, attributes = {}) {
  const list = html("ul", attributes);
  const more = html("button", { class: "link more", click: () => grow().querySelector("button")?.focus() });
  function grow() {
    const first = list.childElementCount;
    fill(list, {}, items.slice(first, first + LISTED_AT_ONCE).map((item, n) => html("li", {}, render(item, first + n))));
    const rest = items.length - list.childElementCount;
    more.hidden = rest === 0;
    show(more, rest > 0 && `Show more (${rest.toLocaleString("en")} left)`);
    return list.children[first];
  }
  grow();
  return [list, more];
}

// A grid of chunks is one stop for Tab, and the arrow keys move within it.
function moveAmongCells(event) {
  const cells = [...event.currentTarget.children];
  const inRow = cells.filter((cell) => cell.offsetTop === cells[0].offsetTop).length;
  const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -inRow, ArrowDown: inRow, Home: -Infinity, End: Infinity }[event.key];
  if (!move) return;
  const next = cells[clamp(cells.indexOf(event.target) + move, 0, cells.length - 1)];
  for (const cell of cells) cell.tabIndex = cell === next ? 0 : -1;
  next.focus();
  event.preventDefault();
  event.stopPropagation();
}

class Inspector {
  constructor(schedule, select) {
    Object.assign(this, { schedule, select, rank: schedule.ranks[0] });
  }

  draw(selection) {
    const { step, node, finding } = selection;
    let words = [html("h3", {}, "Selection"), note("Select a step to see its line and its data, or a chunk to see its route.")];
    if (step !== undefined) words = this.step(step);
    else if (node !== undefined) words = this.chunk(node);
    else if (finding) words = this.finding(finding);
    show(byId("selection"), words);
    const others = this.schedule.findings.filter((other) => other !== finding);
    show(byId("findings"), others.length > 0 && html("h3", {}, finding ? "Other findings" : "Findings"), others.map((f) => this.card(f)));
    this.rank = this.schedule.rankOfSelection(selection) ?? this.rank;
    this.chunks(node);
  }

  link(words, selection) {
    return html("button", { class: "link", click: () => this.select(selection) }, words);
  }

  stepLink(step) {
    return this.link(this.schedule.stepName(step), { step });
  }

  kindOf(step) {
    const family = this.schedule.family(step);
    return html("code", { class: "kind", style: `background:${family.fill};border-color:${family.stroke}` }, this.schedule.label(step));
  }

  step(step) {
    const { schedule } = this;
    return [
      html("h2", {}, capital(schedule.stepName(step))),
      html("p", {}, this.kindOf(step), schedule.sentence(step)),
      schedule.steps.stuck[step] === 1 && html("p", { class: "fault" }, "This step never runs."),
      this.origin(step),
      this.carried(step),
      this.neighbours(step),
      this.times(step),
    ];
  }

  origin(step) {
    const { steps, sites, sources, hasScript } = this.schedule;
    const own = [...new Set([steps.site[step], steps.forwardingSite[step]])].filter((s) => s !== NOBODY);
    const quotes = own.map((site, n) => {
      const [file, line] = sites[site];
      const { name, lines } = sources[file];
      const place = html("p", { class: "site" }, html("code", {}, `${name}:${line}`), n > 0 && ", for its send");
      return [place, hasScript ? quote(lines, line) : this.attributes(step)];
    });
    return own.length > 0 && [html("h3", {}, hasScript ? "Script line" : "Line of the file"), quotes];
  }

  attributes(step) {
    const written = Object.entries(this.schedule.attributes).map(([name, column]) => `${name}="${column[step]}"`);
    return written.length > 0 && html("p", {}, html("code", {}, written.join(" ")));
  }

  carried(step) {
    const { schedule } = this;
    const first = schedule.steps.node[step];
    if (first === NOBODY) return null;
    const nodes = range(schedule.steps.count[step], first);
    const rows = listed(nodes, (node) => this.link(schedule.describe(schedule.data.held[node]), { node }), { class: "data" });
    const races = schedule.faults.some((fault) => fault.code === "race");
    return [html("h3", {}, "Data it carries"), rows, races && note("The file has a race, so this is one of the possible outcomes.")];
  }

  neighbours(step) {
    const { schedule } = this;
    const end = (other) => {
      if (other >= 0) return this.stepLink(other);
      return other === ELSEWHERE ? "a rank that is not on this page" : "no step";
    };
    const row = ({ kind, source, target }) => {
      if (target !== step) return [`${EDGE_WORDS[kind].source} `, end(target)];
      return [`${EDGE_WORDS[kind].target} `, kind === "wait" && source === NOBODY ? "a step that never releases it" : end(source)];
    };
    const edges = schedule.edgesOf(step);
    const rows = [...edges.filter(joinsRanks), ...edges.filter((edge) => !joinsRanks(edge))].map(row);
    return rows.length > 0 && [html("h3", {}, "Messages and waits"), listed(rows, (each) => each)];
  }

  times(step) {
    const line = this.schedule.timeline;
    const rows = line ? line.step.flatMap((s, row) => (s === step ? [row] : [])) : [];
    const words = (row) => {
      const when = `${formatTime(line.start[row])} to ${formatTime(line.end[row])}`;
      const which = line.iterations > 1 ? `Iteration ${line.iteration[row]}: ` : "";
      return which + when + (line.critical.includes(row) ? ", on the critical path" : "");
    };
    return rows.length > 0 && [html("h3", {}, "Predicted time"), listed(rows, words), note(`For ${line.call}.`)];
  }

  chunk(node) {
    const { schedule } = this;
    const { steps } = schedule.route(node);
    const [chunk, step] = [schedule.chunkAt(node), schedule.stepOfNode[node]];
    const name = chunk ? `${chunk.buffer}[${schedule.index(chunk.index)}] of rank ${chunk.rank}` : `a chunk of ${schedule.stepName(step)}`;
    const verb = { input: "Starts as", output: "Ends as" }[chunk?.buffer] ?? "Holds";
    const isPart = schedule.ranks.length < schedule.rankCount;
    return [
      html("h2", {}, `Route of ${name}`),
      html("p", { class: "data" }, `${verb} ${schedule.describe(schedule.data.held[node])}.`),
      chunk?.isWrong && html("p", { class: "fault" }, `It should be ${schedule.describe(chunk.expected)}.`),
      html("h3", {}, plural(steps.length, "step") + (isPart ? " on this page" : "")),
      listed(steps, (each) => [this.kindOf(each), this.stepLink(each)], { class: "route" }),
      isPart && note("A dotted line passes through ranks that are not on this page."),
    ];
  }

  finding(finding) {
    const { steps, notes, notesOnSteps, missingRanks } = finding;
    const row = (words, n) => {
      const isStep = n < notesOnSteps;
      return [isStep && html("span", { class: "badge" }, String(n + 1)), isStep && steps[n] >= 0 ? this.link(words, { step: steps[n] }) : words];
    };
    const unlisted = notesOnSteps > 0 ? [] : steps.filter((step) => step >= 0);
    return [
      html("h2", { class: finding.level }, `${capital(finding.level)}: ${finding.code}`),
      html("p", {}, `${capital(finding.message)}.`),
      finding.site && html("p", {}, html("code", {}, finding.site)),
      finding.details.map(note),
      listed(notes, row, { class: "numbered" }),
      listed(unlisted, (step) => [this.kindOf(step), this.stepLink(step)]),
      missingRanks.length > 0 && note(`It also involves ranks that are not on this page: ${spans(runsOf(missingRanks))}.`),
    ];
  }

  card(finding) {
    const code = html("code", { class: finding.level }, labelOf(finding));
    return html("button", { class: "card", click: () => this.select({ finding }) }, code, finding.message);
  }

  chunks(chosen) {
    const { schedule } = this;
    const heading = html("h3", {}, "Chunks");
    if (!schedule.data) return show(byId("chunks"), heading, note("The data cannot be followed, as the file's buffers are faulty."));
    const option = (rank) => {
      const words = schedule.wrongChunks(rank).length ? `${rank} (wrong output)` : String(rank);
      return html("option", { value: rank, selected: rank === this.rank ? "" : null }, words);
    };
    const options = schedule.ranks.map(option);
    const rows = html("div");
    const draw = () => {
      show(rows, ["input", "output"].map((buffer) => this.buffer(buffer, chosen)));
      for (const cell of rows.querySelectorAll('[tabindex="0"]')) cell.parentNode.scrollTo(0, cell.offsetTop - cell.parentNode.offsetTop - 40);
    };
    const change = (event) => {
      this.rank = Number(event.target.value);
      draw();
    };
    const placement = ` in a call ${schedule.data.inplace ? "in" : "out of"} place`;
    show(byId("chunks"), heading, html("label", {}, "Of rank ", html("select", { id: "chunk-rank", change }, options), placement), rows);
    draw();
  }

  buffer(buffer, chosen) {
    const { schedule } = this;
    const [first, count] = schedule.data.buffers[schedule.ranks.indexOf(this.rank)][buffer];
    const wrong = new Set(buffer === "output" ? schedule.wrongChunks(this.rank) : []);
    // The chosen chunk and the wrong ones get a cell however late in the buffer they are.
    const notable = [chosen, ...wrong].filter((node) => node >= first && node < first + count).slice(0, MAX_CELLS);
    const nodes = [...new Set([...range(Math.min(count, MAX_CELLS), first), ...notable])].sort((a, b) => a - b);
    const cells = nodes.map((node) => {
      const state = { class: wrong.has(node) ? "fault" : null, "aria-current": node === chosen, tabindex: node === (notable[0] ?? first) ? 0 : -1 };
      const about = { id: `${buffer}-${node - first}`, title: schedule.describe(schedule.data.held[node]) };
      return html("button", { ...state, ...about, click: () => this.select({ node }) }, String(schedule.inChunks(node - first)));
    });
    const change = ({ target }) => target.value && target.checkValidity() && this.select({ node: first + Number(target.value) * schedule.rowsPerChunk });
    const last = count / schedule.rowsPerChunk - 1;
    const any = html("input", { id: `${buffer}-index`, type: "number", min: 0, max: last, placeholder: `0-${last}`, change });
    return [
      html("p", {}, `${capital(buffer)} `, count > MAX_CELLS && html("label", {}, "by index ", any)),
      html("div", { class: "cells", keydown: moveAmongCells }, cells),
    ];
  }
}

function quote(lines, current) {
  const numbers = range(5, current - 2).filter((number) => lines[number]);
  const indent = Math.min(...numbers.map((number) => lines[number].search(/\S|$/)));
  const row = (number) => html("span", { "data-line": number, class: number === current ? "current" : null }, lines[number].slice(indent));
  return numbers.length > 0 && html("pre", { class: "source" }, numbers.map(row));
}
