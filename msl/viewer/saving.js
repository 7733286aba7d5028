// Saves a figure as an SVG file that can be read without the page.

// `caption` is a list of [words, colour]. It goes above the figure, where it cannot be missed.
function saveSvg(picture, caption, name) {
  const copy = picture.cloneNode(true);
  const { x, y, width, height } = picture.viewBox.baseVal;
  const lines = svg("g");
  let room = 8;
  for (const [words, colour] of caption) {
    const block = paragraph(words, 14, room + 14, Math.min(width, 1100) - 28, { fill: colour });
    lines.append(block);
    room += block.childElementCount * LINE_HEIGHT + 3;
  }
  const paper = svg("rect", { width, height: room + 1, fill: "#fff" });
  const above = svg("g", { class: "caption", transform: `translate(${x} ${y - room})` }, paper, lines);
  fill(copy, { height: height + room, viewBox: `${x} ${y - room} ${width} ${height + room}` }, [above]);
  const file = new Blob([new XMLSerializer().serializeToString(copy)], { type: "image/svg+xml" });
  const address = URL.createObjectURL(file);
  html("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60000);
}

function captionOf(schedule) {
  const { name, status, concerns } = schedule;
  const rows = (finding) => [
    [`${labelOf(finding)}: ${finding.message}`, LEVEL_COLOURS[finding.level]],
    ...finding.details.map((detail) => [detail, MUTED]),
  ];
  return [[`${name}: ${status.headline}`, LEVEL_COLOURS[status.level]], ...concerns.flatMap(rows)];
}
