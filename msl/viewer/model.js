// One file's shown ranks. A step is known by its row in the data, and a row of a chunk by its node.

const NOBODY = -1;
const ELSEWHERE = -2;
const BUFFERS = ["input", "output", "scratch", "message"];

// Okabe and Ito's hues, with a tint of each. Labels say the same as the colours.
const FAMILIES = {
  send: { name: "send", stroke: "#0072b2", fill: "#a9d2ee" },
  receive: { name: "receive", stroke: "#3d9bd1", fill: "#e6f3fc" },
  forward: { name: "receive and forward", stroke: "#008a64", fill: "#b5e5d3" },
  add: { name: "receive and add", stroke: "#b57a00", fill: "#fbd98b" },
  copy: { name: "local copy", stroke: "#6f7a89", fill: "#e6e9ee" },
  reduce: { name: "local add", stroke: "#b0558a", fill: "#f0cbe0" },
  nop: { name: "wait only", stroke: "#98a2b0", fill: "#ffffff" },
  sync: { name: "synchronize", stroke: "#8a4fa8", fill: "#f6effa" },
};

// What a step does at the target and at the source of each kind of edge. The m keys follow an edge
// that `joinsRanks`, and the w key any other.
const EDGE_WORDS = {
  message: { target: "Receives from", source: "Sends to", joinsRanks: true },
  packet: { target: "Reads packets from", source: "Writes packets for", joinsRanks: true },
  signal: { target: "Waits for a signal from", source: "Signals", joinsRanks: true },
  wait: { target: "Waits for", source: "Releases" },
  semaphore: { target: "Acquires a semaphore after", source: "Releases a semaphore to" },
  barrier: { target: "Waits at a barrier for", source: "Reaches a barrier for" },
};

const isMessage = (operand) => operand.buffer === "message";
const isInMemory = (operand) => !isMessage(operand);
const joinsRanks = (edge) => Boolean(EDGE_WORDS[edge.kind].joinsRanks);
const listOf = (words) => (words.length > 1 ? `${words.slice(0, -1).join(", ")} and ${words.at(-1)}` : words[0]);

// The sentence for a step that sends or receives. `src` and `dst` name its operands in memory, and
// `from` and `to` are its peers; each is undefined if the step has none.
function messageSentence({ src, dst, from, to }) {
  if (from === undefined) return `Sends ${src} to rank ${to}.`;
  if (!src) return `Receives from rank ${from} into ${dst}${to === undefined ? "" : `, and forwards that to rank ${to}`}.`;
  const adds = `Adds ${src} to what rank ${from} sends`;
  if (!dst) return `${adds}, and sends the sum to rank ${to} without storing it.`;
  if (to === undefined) return `${adds}, and stores the sum in ${dst}.`;
  return `${adds}, stores the sum in ${dst} and sends it to rank ${to}.`;
}

// The sentence for a step whose operands are all in memory, on any rank.
function memorySentence(sources, destinations) {
  if (sources.length === 1) return `Copies ${sources[0]} to ${listOf(destinations)}.`;
  if (destinations.length === 1 && destinations[0] === sources[0]) return `Adds ${listOf(sources.slice(1))} to ${sources[0]}.`;
  return `Adds ${listOf(sources)}, and stores the sum in ${listOf(destinations)}.`;
}

function spans(runs, maximum = 8) {
  const words = runs.slice(0, maximum).map(([low, high]) => (low === high ? low : `${low}-${high}`));
  return words.join(", ") + (runs.length > maximum ? `, … ${runs.at(-1)[1]}` : "");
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
      if (first !== NOBODY) this.stepOfNode.fill(step, first, first + this.steps.count[step]);
    });
    const emptyLists = () => this.blockOf.map(() => []);
    this.reads = emptyLists();
    this.writes = emptyLists();
    const { operands, edges } = record;
    operands.step.forEach((step, n) => {
      const operand = { rank: operands.rank[n], buffer: BUFFERS[operands.buffer[n]], offset: operands.offset[n] };
      (operands.writes[n] ? this.writes : this.reads)[step].push(operand);
    });
    this.incoming = emptyLists();
    this.outgoing = emptyLists();
    edges.kind.forEach((kind, n) => {
      const edge = { kind: this.edgeKinds[kind], source: edges.source[n], target: edges.target[n] };
      this.incoming[edge.target]?.push(edge);
      this.outgoing[edge.source]?.push(edge);
    });
    this.faults = this.findings.filter((finding) => finding.level === "fault");
    this.concerns = this.findings.filter((finding) => finding.level !== "note");
  }

  label(step) { return this.labels[this.steps.label[step]]; }
  rank(step) { return this.blocks.rank[this.blockOf[step]]; }
  stepsOf(block) { return range(this.blocks.length[block], this.firstStep[block]); }
  edgesOf(step) { return [...this.incoming[step], ...this.outgoing[step]]; }

  stepName(step) {
    const block = this.blockOf[step];
    return `rank ${this.rank(step)}, threadblock ${this.blocks.id[block]}, step ${this.steps.position[step]}`;
  }

  family(step) {
    const [reads, writes] = [this.reads[step], this.writes[step]];
    if (!reads.length) return this.edgesOf(step).every((edge) => edge.kind === "wait") ? FAMILIES.nop : FAMILIES.sync;
    const isRemote = (operand) => isMessage(operand) || operand.rank !== this.rank(step);
    const [receives, sends] = [reads.some(isRemote), writes.some(isRemote)];
    if (reads.length > 1) return receives ? FAMILIES.add : FAMILIES.reduce;
    if (receives) return sends ? FAMILIES.forward : FAMILIES.receive;
    return sends ? FAMILIES.send : FAMILIES.copy;
  }

  // An offset in rows as one in chunks, which can have a fraction.
  inChunks(offset) { return Number((offset / this.rowsPerChunk).toFixed(4)); }

  // Some rows as an index in chunks, such as `3`, `3:5` or `3.5:4`.
  index(offset, count = 1) {
    const isOneChunk = count === this.rowsPerChunk && offset % count === 0;
    return isOneChunk ? `${this.inChunks(offset)}` : `${this.inChunks(offset)}:${this.inChunks(offset + count)}`;
  }

  // The operand that a step is known by, such as `o3` or `s0:2@1`: where its result lands, or else its source.
  shortOperand(step) {
    const operand = this.writes[step].find(isInMemory) ?? this.reads[step].find(isInMemory);
    if (!operand) return "";
    const owner = operand.rank === this.rank(step) ? "" : `@${operand.rank}`;
    return operand.buffer[0] + this.index(operand.offset, this.steps.count[step]) + owner;
  }

  sentence(step) {
    const [reads, writes] = [this.reads[step], this.writes[step]];
    if (!reads.length) return this.family(step) === FAMILIES.nop ? "Moves no data, and only holds back the steps after it." : "Synchronizes, and moves no data.";
    const name = ({ rank, buffer, offset }) => {
      return `${buffer}[${this.index(offset, this.steps.count[step])}]${rank === this.rank(step) ? "" : ` of rank ${rank}`}`;
    };
    const [sources, destinations] = [reads, writes].map((operands) => operands.filter(isInMemory).map(name));
    const [from, to] = [reads, writes].map((operands) => operands.find(isMessage)?.rank);
    if (from === undefined && to === undefined) return memorySentence(sources, destinations);
    return messageSentence({ src: listOf(sources), dst: listOf(destinations), from, to });
  }

  // Whether data leaves the shown ranks at step `from`, and comes back at step `to`.
  isDetour(from, to) {
    const isHidden = (operand) => !this.ranks.includes(operand.rank);
    return this.writes[from].some(isHidden) && this.reads[to].some(isHidden);
  }

  describe(value) {
    if (value === NOBODY) return "nothing (never written)";
    const sums = this.data.values[value];
    const words = sums.slice(0, 12).map(([set, index, times]) => {
      const runs = this.data.rankSets[set];
      const isOne = runs.length === 1 && runs[0][0] === runs[0][1];
      const sum = isOne ? `input[${this.index(index)}] of rank ${runs[0][0]}` : `sum of input[${this.index(index)}] over ranks ${spans(runs)}`;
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
