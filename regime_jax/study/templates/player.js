// Shows a pair. Each side becomes a view with a `length`, which `show(time)` moves through.
const SVG = "http://www.w3.org/2000/svg";
const COLOURS = {
  plain: "#f4f1e8", grass: "#b5dd8f", sand: "#f0dca0", mud: "#b99a7a", water: "#8fc3ee",
  ice: "#d6f1f7", rock: "#b3b7bd", forest: "#6fb07a", swamp: "#9aa86b", snow: "#ffffff",
  lava: "#f58a66", gold: "#ffd23f",
};
const player = { views: [], time: 0, length: 0, playing: true, timer: 0 };
const mediaUrl = (key) => byId(`media-${key}`).textContent;

function shape(parent, tag, attributes, text = "") {
  const node = parent.appendChild(document.createElementNS(SVG, tag));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function gridView(stage, cells) {
  const columns = study.grid[0].length;
  const svg = shape(stage, "svg", { viewBox: `0 0 ${columns * 50} ${study.grid.length * 50}` });
  const corner = (cell) => [(cell % columns) * 50, Math.floor(cell / columns) * 50];
  study.grid.flat().forEach((terrain, cell) => {
    const [x, y] = corner(cell);
    const name = study.features[terrain];
    shape(svg, "rect", { x, y, width: 50, height: 50, fill: COLOURS[name] ?? "#ddd", stroke: "#ccc" });
    const place = { x: x + 25, y: y + 46, "font-size": 11, "text-anchor": "middle" };
    if (terrain) shape(svg, "text", place, name);
  });
  const points = cells.map(corner).map(([x, y]) => [x + 25, y + 22]);
  const line = { fill: "none", stroke: "#1f5fbf", "stroke-width": 4, "stroke-linejoin": "round" };
  shape(svg, "polyline", { ...line, points, opacity: 0.25 });
  shape(svg, "circle", { ...line, cx: points[0][0], cy: points[0][1], r: 5, fill: "white" });
  const trail = shape(svg, "polyline", line);
  const walker = shape(svg, "circle", { r: 10, fill: "#1d2733", stroke: "white", "stroke-width": 2 });
  const show = (time) => {
    trail.setAttribute("points", points.slice(0, time + 1));
    walker.setAttribute("transform", `translate(${points[time]})`);
  };
  return { length: cells.length, show };
}

function framesView(stage, keys) {
  const image = stage.appendChild(Object.assign(new Image(), { alt: "This trajectory" }));
  return { length: keys.length, show: (time) => (image.src = mediaUrl(keys[time])) };
}

function clipView(stage, key) {
  const settings = { src: mediaUrl(key), muted: true, autoplay: true, loop: true, controls: true };
  const video = stage.appendChild(Object.assign(document.createElement("video"), settings));
  video.onerror = () => (stage.textContent = "This browser cannot play the clip.");
  return { length: 1, show() {} };
}

function view(stage, side) {
  stage.replaceChildren();
  if (side.cells.length) return gridView(stage, side.cells);
  if (!side.media.length) return null;
  const isClip = mediaUrl(side.media[0]).startsWith("data:video");
  return isClip ? clipView(stage, side.media[0]) : framesView(stage, side.media);
}

function showFeatures([left, right]) {
  byId("features").replaceChildren();
  study.features.forEach((name, i) => {
    if (study.features.length > 6 && !left.totals[i] && !right.totals[i]) return;
    const row = byId("features").insertRow();
    row.className = left.totals[i] === right.totals[i] ? "same" : "";
    row.insertCell().textContent = left.totals[i];
    row.appendChild(document.createElement("th")).textContent = name;
    row.insertCell().textContent = right.totals[i];
  });
}

function seek(time) {
  player.time = time;
  byId("time").value = time;
  for (const { show, length } of player.views) show(Math.min(time, length - 1));
}

function play(playing) {
  player.playing = playing;
  byId("play").textContent = playing ? "Pause (space)" : "Play (space)";
  clearInterval(player.timer);
  if (!playing || player.length < 2) return;
  // The last picture is held for a moment, so that the end is told from the next start.
  const pause = Math.ceil(player.length / 4);
  const interval = Math.min(400, Math.max(60, 4000 / player.length));
  player.timer = setInterval(() => seek((player.time + 1) % (player.length + pause)), interval);
}

function showPair(pair) {
  const sections = [byId("left-side"), byId("right-side")];
  const sides = pair?.sides ?? [];
  byId("pair").dataset.id = pair?.id ?? "";
  player.views = sides.flatMap((side, i) => {
    sections[i].querySelector("span").textContent = side.title;
    return view(sections[i].querySelector(".stage"), side) ?? [];
  });
  player.length = Math.max(0, ...player.views.map(({ length }) => length));
  byId("time").max = player.length - 1;
  byId("player").hidden = player.length < 2;
  if (pair) showFeatures(sides);
  if (pair && player.views.length < 2) byId("details").open = true;
  seek(0);
  play(player.playing);
}

byId("play").onclick = () => play(!player.playing);
byId("time").oninput = (event) => {
  play(false);
  seek(Number(event.target.value));
};
