// The labeller's key presses are a list of [id, answer, time], kept in the browser's storage.
// The list spans the study's rounds, so answers that were never saved reach the next round's file.
const STORAGE = `regime-study-1-${study.token}`;
const ANSWERS = ["left", "right", "tie", "skip"];
const KEYS = {
  arrowleft: "left", l: "left", arrowright: "right", r: "right", arrowdown: "tie", t: "tie",
  arrowup: "skip", s: "skip", u: "undo", z: "undo", backspace: "undo", " ": "play",
};
const places = new Map(study.pairs.map((pair, place) => [pair.id, place]));
const blank = () => ({ name: "", presses: [], unsaved: false });
let state = blank();
let place = -1;

const latest = () => new Map(state.presses.map((press) => [press[0], press]));
const lastUndoable = () => state.presses.findLastIndex(([id]) => places.has(id));
const notify = (text) => (byId("notice").textContent = text);

function useStorage(action) {
  try {
    action();
  } catch {
    notify("This browser cannot keep your progress. Save your answers before you close the page.");
    window.onbeforeunload = () => state.unsaved || undefined;
  }
}

function restore() {
  useStorage(() => (state = JSON.parse(localStorage.getItem(STORAGE)) ?? blank()));
  byId("name").value = state.name;
}

function keep(changes) {
  Object.assign(state, changes);
  useStorage(() => localStorage.setItem(STORAGE, JSON.stringify(state)));
  showProgress();
}

function goTo(next) {
  place = next;
  byId("pair").hidden = byId("place").hidden = place < 0;
  byId("done").hidden = place >= 0;
  byId("number").value = place + 1;
  showPair(study.pairs[place]);
  showProgress();
}

function goToUnanswered(from) {
  const answered = latest();
  const open = (start) => study.pairs.findIndex((pair, i) => i >= start && !answered.has(pair.id));
  goTo(open(from) < 0 ? open(0) : open(from));
}

function resume() {
  restore();
  goToUnanswered(places.get(state.presses.at(-1)?.[0]) ?? 0);
}

function showProgress() {
  const answered = latest();
  const count = study.pairs.filter((pair) => answered.has(pair.id)).length;
  Object.assign(byId("bar"), { max: study.pairs.length, value: count });
  byId("progress").textContent =
    `${count} of ${study.pairs.length} answered${state.unsaved ? ", not yet saved to a file" : ""}`;
  for (const word of ANSWERS) {
    byId(word).disabled = place < 0;
    byId(word).ariaPressed = answered.get(study.pairs[place]?.id)?.[1] === word;
  }
  byId("undo").disabled = lastUndoable() < 0;
}

function answer(word) {
  state.presses.push([study.pairs[place].id, word, Date.now()]);
  keep({ unsaved: true });
  goToUnanswered(place);
}

function undo() {
  const [[id]] = state.presses.splice(lastUndoable(), 1);
  // An answer that comes back must be newer than the undone one, which may have been sent.
  const earlier = latest().get(id);
  if (earlier) earlier[2] = Date.now();
  keep({ unsaved: true });
  goTo(places.get(id));
}

function save() {
  const name = state.name.trim();
  if (!name) {
    notify("Type your name, so that your answers are kept apart from other people's. Then save.");
    return byId("name").focus();
  }
  // The apostrophe keeps a spreadsheet from running the name as a formula.
  const cell = `"${name.replace(/^(?='*\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  const rows = [...latest().values()].map(
    ([id, word, time]) => `${id},${word},${cell},${new Date(time).toISOString()}\n`,
  );
  const file = new Blob(["id,answer,labeller,answered_at\n", ...rows], { type: "text/csv" });
  const download = `answers-${name.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 60)}.csv`;
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download }).click();
  notify(`Your browser is saving ${download}. Send that file back.`);
  keep({ unsaved: false });
}

function restart() {
  if (state.unsaved) return notify("Save these answers before another labeller starts.");
  if (!confirm("Clear this name and its answers from this browser? Saved files stay.")) return;
  notify("");
  keep(blank());
  byId("name").value = "";
  goToUnanswered(0);
}

for (const word of ANSWERS) byId(word).onclick = () => answer(word);
byId("undo").onclick = undo;
byId("save").onclick = save;
byId("restart").onclick = restart;
byId("name").oninput = (event) => keep({ name: event.target.value });
byId("number").onchange = (event) =>
  goTo(Math.min(Math.max(Math.round(event.target.value), 1), study.pairs.length) - 1);

document.addEventListener("keydown", (event) => {
  if (event.target.matches("#name, #number")) {
    if (event.key === "Enter") event.target.blur();
    return;
  }
  const button = KEYS[event.key.toLowerCase()];
  if (!button || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // A key that is held down must not answer pairs that nobody saw.
  if (!event.repeat) byId(button).click();
});
// Follow another tab on the same study, so that neither overwrites the other's answers.
window.addEventListener("storage", (event) => event.key === STORAGE && resume());
resume();
