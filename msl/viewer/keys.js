// What a key selects next; undefined if it selects nothing new.

function selectionAfter(key, figure, selection) {
  const { schedule } = figure;
  if (key === "Escape") return {};
  if (key === "f") {
    const { findings } = schedule;
    return findings.length ? { finding: findings[(findings.indexOf(selection.finding) + 1) % findings.length] } : undefined;
  }
  const here = [selection.step, schedule.stepOfNode[selection.node], ...(selection.finding?.steps ?? [])].find((s) => figure.boxes.has(s));
  const stepTo = (step) => (step >= 0 ? { step } : undefined);
  if (here === undefined) return key.startsWith("Arrow") ? stepTo(figure.boxes.keys().next().value) : undefined;
  const { node } = schedule.steps;
  if (key === "c") return node[here] === NOBODY ? undefined : { node: node[here] };
  const moves = {
    ArrowLeft: () => along(figure, here, -1),
    ArrowRight: () => along(figure, here, 1),
    ArrowUp: () => across(figure, here, -1),
    ArrowDown: () => across(figure, here, 1),
    m: () => schedule.outgoing[here].find(joinsRanks)?.target,
    M: () => schedule.incoming[here].find(joinsRanks)?.source,
    w: () => schedule.incoming[here].find((edge) => !joinsRanks(edge))?.source,
  };
  return stepTo(moves[key]?.());
}

function along(figure, step, way) {
  const own = figure.schedule.stepsOf(figure.schedule.blockOf[step]).filter((each) => figure.boxes.has(each));
  return own[own.indexOf(step) + way] ?? step;
}

// The nearest step in the next lane that has any.
function across(figure, step, way) {
  const here = figure.boxes.get(step);
  let [best, shortest] = [step, Infinity];
  for (const [other, { x, y }] of figure.boxes) {
    const distance = (y - here.y) * way * 1e7 + Math.abs(x - here.x);
    if ((y - here.y) * way > 0 && distance < shortest) [best, shortest] = [other, distance];
  }
  return best;
}
