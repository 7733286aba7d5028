// One file's shown ranks: steps by their row in the data, and chunks by their node.

const NOBODY = -1;
const ELSEWHERE = -2;
const BUFFERS = ["input", "output", "scratch"];

// Okabe and Ito's hues, with a tint of each. Labels say the same as the colours.
const FAMILIES = {
  send: { name: "send", stroke: "#0072b2", fill: "#a9d2ee" },
  receive: { name: "receive", stroke: "#3d9bd1", fill: "#e6f3fc" },
  forward: { name: "receive and forward", stroke: "#008a64", fill: "#b5e5d3" },
  add: { name: "receive and add", stroke: "#b57a00", fill: "#fbd98b" },
  copy: { name: "local copy", stroke: "#6f7a89", fill: "#e6e9ee" },
  reduce: { name: "local add", stroke: "#b0558a", fill: "#f0cbe0" },
  nop: { name: "wait only", stroke: "#98a2b0", fill: "#ffffff" },
};

// In the order of the schedule's step types.
const KINDS = [
  ["nop", "nop", "", () => "Only waits, on behalf of the next step."],
  ["s", "send", "s", (s) => `Sends ${s.src} to rank ${s.to}.`],
  ["r", "receive", "gw", (s) => `Receives from rank ${s.from} into ${s.dst}.`],
  ["rcs", "forward", "gws", (s) => `Receives from rank ${s.from} into ${s.dst}, and forwards that to rank ${s.to}.`],
  ["rrs", "add", "gs", (s) => `Adds ${s.src} to what rank ${s.from} sends, and sends the sum to rank ${s.to} without storing it.`],
  ["rrc", "add", "gw", (s) => `Adds ${s.src} to what rank ${s.from} sends, and stores the sum in ${s.dst}.`],
  ["rrcs", "add", "gws", (s) => `Adds ${s.src} to what rank ${s.from} sends, stores the sum in ${s.dst} and sends it to rank ${s.to}.`],
  ["cpy", "copy", "w", (s) => `Copies ${s.src} to ${s.dst}.`],
  ["re", "reduce", "w", (s) => `Adds ${s.src} to ${s.dst}.`],
].map(([name, family, does, sentence]) => ({
  name,
  family: FAMILIES[family],
  sentence,
  receives: does.includes("g"),
  sends: does.includes("s"),
  writes: does.includes("w"),
}));

function spans(runs, most = 8) {
  const words = runs.slice(0, most).map(([low, high]) => (low === high ? low : `${low}-${high}`));
  return words.join(", ") + (runs.length > most ? `, … ${runs.at(-1)[1]}` : "");
}

function runsOf(sorted) {
  const runs = [];
  for (const number of sorted) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs;
}

// As the terminal writes it.
const labelOf = ({ level, code }) => `${level === "fault" ? "error" : level}[${code}]`;

class Schedule {
  constructor(record) {
    Object.assign(this, record);
    this.firstStep = [0];
    for (const length of this.blocks.length) this.firstStep.push(this.firstStep.at(-1) + length);
    this.blockOf = this.blocks.length.flatMap((length, block) => Array(length).fill(block));
    this.stepOfNode = Array(this.data?.held.length ?? 0).fill(NOBODY);
    this.steps.node.forEach((first, step) => {
      if (first !== NOBODY) this.stepOfNode.fill(step, first, first + this.steps.moved[step]);
    });
    this.faults = this.findings.filter((finding) => finding.level === "fault");
    this.concerns = this.findings.filter((finding) => finding.level !== "note");
  }

  kind(step) { return KINDS[this.steps.type[step]]; }
  rank(step) { return this.blocks.rank[this.blockOf[step]]; }
  stepsOf(block) { return range(this.blocks.length[block], this.firstStep[block]); }
  waitersFor(step) { return this.steps.awaited.flatMap((s, waiter) => (s === step ? [waiter] : [])); }

  stepName(step) {
    const block = this.blockOf[step];
    return `rank ${this.rank(step)}, threadblock ${this.blocks.id[block]}, step ${step - this.firstStep[block]}`;
  }

  // The buffer and offset that a step's result is known by: where it lands, or else its source.
  place(step, side = this.kind(step).writes ? "dst" : "src") {
    return [BUFFERS[this.steps[`${side}_buffer`][step]], this.steps[`${side}_offset`][step]];
  }

  sentence(step) {
    const count = this.steps.moved[step];
    const block = this.blockOf[step];
    const [src, dst] = ["src", "dst"].map((side) => {
      const [buffer, offset] = this.place(step, side);
      return count === 1 ? `${buffer}[${offset}]` : `${buffer}[${offset}:${offset + count}]`;
    });
    const [from, to] = [this.blocks.recv_peer[block], this.blocks.send_peer[block]];
    return this.kind(step).sentence({ src, dst, from, to });
  }

  describe(value) {
    if (value === NOBODY) return "nothing (never written)";
    const sums = this.data.values[value];
    const words = sums.slice(0, 12).map(([set, index, times]) => {
      const runs = this.data.rankSets[set];
      const isOne = runs.length === 1 && runs[0][0] === runs[0][1];
      const sum = isOne ? `input[${index}] of rank ${runs[0][0]}` : `sum of input[${index}] over ranks ${spans(runs)}`;
      return times === 1 ? sum : `${times < 2 ** 53 ? times : "very many"} × ${sum}`;
    });
    return words.join(" + ") + (sums.length > words.length ? " + …" : "");
  }

  // The input or output chunk that a node is, or null for one in a step.
  chunkAt(node) {
    for (const [number, buffers] of this.data.buffers.entries()) {
      for (const buffer of ["input", "output"]) {
        const index = node - buffers[buffer][0];
        if (index < 0 || index >= buffers[buffer][1]) continue;
        const expected = buffer === "output" ? buffers.expected[index] : NOBODY;
        const isWrong = expected !== NOBODY && expected !== this.data.held[node];
        return { rank: this.ranks[number], buffer, index, expected, isWrong };
      }
    }
    return null;
  }

  // The nodes of a rank's output that do not end as they should.
  wrongChunks(rank) {
    const { output: [first, count], expected } = this.data.buffers[this.ranks.indexOf(rank)];
    return range(count, first).filter((node) => ![NOBODY, this.data.held[node]].includes(expected[node - first]));
  }

  // The rank on this page that a selection is about, if there is one.
  rankOfSelection({ step, node, finding }) {
    if (step !== undefined) return this.rank(step);
    if (node !== undefined) return this.chunkAt(node)?.rank ?? this.rank(this.stepOfNode[node]);
    if (!finding) return undefined;
    const named = [...finding.steps.map((each) => this.rank(each)), ...finding.places.map(([rank]) => rank)];
    return named.find((rank) => this.ranks.includes(rank));
  }

  // All that a chunk was made from, and all that is made from it.
  route(node) {
    const parents = this.data.parents;
    if (!this.children) {
      this.children = parents.map(() => []);
      parents.forEach((own, child) => own.forEach((parent) => this.children[parent].push(child)));
    }
    const hops = new Map();
    const nodes = new Set();
    for (const next of [parents, this.children]) {
      const reached = new Set([node]);
      for (const near of reached) {
        nodes.add(near);
        for (const far of next[near]) {
          reached.add(far);
          const ends = (next === parents ? [far, near] : [near, far]).map((n) => this.stepOfNode[n]);
          if (!ends.includes(NOBODY)) hops.set(String(ends), ends);
        }
      }
    }
    const steps = [...new Set([...nodes].map((n) => this.stepOfNode[n]))].filter((s) => s !== NOBODY);
    steps.sort((a, b) => this.steps.column[a] - this.steps.column[b] || a - b);
    return { steps, hops: [...hops.values()] };
  }

  blocksOf(finding) {
    const isNamed = (block) => finding.places.some(
      ([rank, id]) => rank === this.blocks.rank[block] && (id === null || id === this.blocks.id[block]),
    );
    return range(this.blocks.id.length).filter(isNamed);
  }
}
