// A set of songs: its name, adding files to it, tagging and preparing it, and its cards.

import { $, clock, element, request, showError } from "../shell/shell.js";
import { ask, count, fileRoute, isActive, setProgress, setRoute, setText, stageWords, syncChildren } from "./api.js";
import { Song, saveAll } from "./song.js";
import { acting, deleteWithUndo, view } from "./view.js";

const FIRST_NAME = "My songs";
const TEXT = /\.(txt|lrc|srt|vtt|json|jsonl|csv|tsv)$/i;
const MAX_NOTES = 8;
const SHOW_UPLOADS_MS = 500;

const cards = new WeakMap(); // each Song by its element
let shown = null; // { view, state, detail }
let overview = null;
let upload = null; // { set, done, total, stopping } while files are being sent
let refusals = { set: null, messages: [] };

const songs = () => [...$("songs").children].map((root) => cards.get(root));
const places = new WeakMap(); // the folder that each dropped file was in
const placeOf = (file) => places.get(file) ?? "";
const pathOf = (file) => `${placeOf(file)}/${file.name}`;
const stem = (name) => name.replace(/(_prompt|_lyrics|\.caption|\.lyrics)?\.\w+$/i, "").toLowerCase();

/** The first of `nameOf(1)`, `nameOf(2)` and so on that none of `entries` has. */
export function freeName(nameOf, entries) {
  const taken = new Set(entries.map((entry) => entry.name.toLowerCase()));
  for (let number = 1; ; number++) if (!taken.has(nameOf(number).toLowerCase())) return nameOf(number);
}

export async function newSet(name = freeName((number) => (number > 1 ? `${FIRST_NAME} ${number}` : FIRST_NAME), overview?.sets ?? [])) {
  const made = await ask("POST", "training/sets", { name });
  await view.open("set", made.name);
  return made.name;
}

/** Show a set of the overview, or with none the place for the first. Returns how many songs it has, and how many lack a caption. */
export async function showSet(set, latest) {
  overview = latest;
  const state = JSON.stringify([set?.task, view.changes]);
  if (shown?.view !== view.current || shown.state !== state) await load(set, state);
  showWork(set?.task);
  return showFacts();
}

async function load(set, state) {
  const [asked, askedAt] = [view.current, performance.now()];
  const detail = set ? await ask("GET", setRoute(set.name)) : { songs: [], tables: [], notes: [] };
  if (view.current !== asked) return;
  if (shown?.view.name !== asked.name || !shown) {
    syncChildren($("songs"), [], null, (root) => cards.get(root).close());
    $("set-name").value = set?.name ?? FIRST_NAME;
  }
  shown = { view: asked, state, detail };

  const byName = new Map(detail.songs.map((song) => [song.name, song]));
  const make = (name) => {
    const song = new Song(set.name, byName.get(name), showFacts);
    cards.set(song.root, song);
    return song.root;
  };
  syncChildren($("songs"), [...byName.keys()], make, (root) => cards.get(root).close());
  for (const song of songs()) song.show(byName.get(song.name), askedAt);
  syncChildren($("tables"), detail.tables, (name) => {
    const onclick = acting(() => deleteWithUndo(fileRoute(set.name, name), `Removed ${name}`));
    return element("li", {}, name, element("button", { className: "quiet", ariaLabel: `Remove ${name}`, onclick }, "Remove"));
  });
  $("delete-set").hidden = !set;
}

function showFacts() {
  const [all, seconds] = [songs(), shown?.detail.songs.reduce((sum, song) => sum + (song.seconds ?? 0), 0)];
  const uncaptioned = all.filter((song) => !song.hasCaption).length;
  const facts = [count(all.length, "song"), clock(Math.round(seconds)), uncaptioned && `${uncaptioned} with no caption`];
  setText($("set-facts"), all.length ? facts.filter(Boolean).join(" · ") : "");
  $("to-training").hidden = all.length < 3;
  $("add-songs").classList.toggle("primary", !all.length);
  return { total: all.length, uncaptioned };
}

function showWork(task) {
  const sending = upload?.set === view.current.name ? upload : null;
  const [work, outcome] = [$("set-work"), shown?.detail.outcome];
  if (!sending && !isActive(task) && work.contains(document.activeElement)) $("add-songs").focus();
  work.hidden = !sending && !isActive(task);
  if (!work.hidden) {
    setText(work.querySelector("span"), sending ? `Adding file ${sending.done + 1} of ${sending.total}` : stageWords(task));
    setProgress(work.querySelector("progress"), (sending ?? task).done, (sending ?? task).total);
  }
  // A button that is disabled would drop the keyboard's focus, so these are only marked as busy.
  for (const button of [$("auto-tag"), $("prepare")]) Object.assign(button, { disabled: !songs().length, ariaDisabled: !work.hidden });
  $("auto-tag").title = `Fill in the missing ${overview.has_planner ? "captions, lyrics, tempos and keys" : "tempos and keys"} by listening`;

  setText($("set-news"), work.hidden && outcome?.state === "finished" ? finishedWords(task?.kind, outcome) : "");
  const skipped = Object.entries(outcome?.skipped ?? {}).map(([name, reason]) => `${name}: ${reason}`);
  const refused = refusals.set === view.current.name ? refusals.messages : [];
  const notes = [...new Set([outcome?.error, ...refused, ...(shown?.detail.notes ?? []), ...skipped].filter(Boolean))];
  const listed = notes.length > MAX_NOTES ? [...notes.slice(0, MAX_NOTES - 1), `And ${notes.length - MAX_NOTES + 1} more.`] : notes;
  syncChildren($("set-notes"), listed, (note) => element("li", {}, note));
}

function finishedWords(kind, { songs }) {
  if (kind === "prepare") return `Prepared ${count(songs, "song")}. A run encodes only what changes from now on.`;
  const lacking = overview.has_planner ? "" : " This model has no planner, so it guesses only tempos and keys.";
  return `Listened to ${count(songs, "song")}. Guesses are outlined in blue, and what was unclear is left empty.${lacking}`;
}

/** Songs go first, so that the text of one that is refused does not end up with another of its name. */
async function addFiles(files) {
  if (upload) throw new Error("Files are still being added. Wait for them first.");
  if (!files.length) return;
  const sending = (upload = { set: view.current.name, done: 0, total: files.length, stopping: new AbortController() });
  const [messages, refusedStems] = [[], new Set()];
  let shownAt = -Infinity;
  try {
    sending.set ??= await newSet($("set-name").value);
    refusals = { set: sending.set, messages };
    for (const file of files.toSorted((a, b) => TEXT.test(a.name) - TEXT.test(b.name))) {
      if (performance.now() - shownAt > SHOW_UPLOADS_MS) {
        view.changes++;
        await view.refresh();
        shownAt = performance.now();
      }
      try {
        if (file.size > overview.max_upload_bytes) throw Object.assign(new Error(`${file.name} is too large. Save it as FLAC.`), { status: 413 });
        if (!(TEXT.test(file.name) && refusedStems.has(stem(pathOf(file))))) {
          const route = `${fileRoute(sending.set, file.name)}&folder=${encodeURIComponent(placeOf(file))}`;
          await request(route, { method: "PUT", body: file, signal: sending.stopping.signal });
        }
      } catch (error) {
        if (error.name === "AbortError") break;
        if (!error.status) throw error;
        if (error.status === 409) refusedStems.add(stem(pathOf(file))).add(pathOf(file).toLowerCase());
        messages.push(error.message);
      }
      sending.done++;
    }
  } finally {
    upload = null;
  }
}

/** The files in what was dropped, and in its folders. Hidden ones are left out. */
async function filesIn(entries) {
  const files = [];
  for (const entry of entries.filter(({ name }) => !name.startsWith("."))) {
    if (entry.isFile) {
      files.push(await new Promise((done, fail) => entry.file(done, fail)));
      places.set(files.at(-1), entry.fullPath.slice(0, -entry.name.length));
    }
    const reader = entry.isDirectory && entry.createReader();
    for (let some; reader && (some = await new Promise((done, fail) => reader.readEntries(done, fail))).length; ) files.push(...(await filesIn(some)));
  }
  return files;
}

function add(finding) {
  finding.then(addFiles).catch(showError).finally(() => (view.changes++, view.refresh()));
}

$("add-songs").onclick = () => $("song-files").click();
$("song-files").onchange = ({ target }) => {
  add(Promise.resolve([...target.files]));
  target.value = "";
};

const hasFiles = (event) => event.dataTransfer.types.includes("Files");
$("training").ondragover = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault(); // Or the browser would leave the page for the file.
  event.dataTransfer.dropEffect = $("set").hidden ? "none" : "copy";
  $("songs-card").classList.add("over");
};
$("training").ondragleave = () => $("songs-card").classList.remove("over");
$("training").ondrop = (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  $("songs-card").classList.remove("over");
  const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
  if (!$("set").hidden) add(entries.every(Boolean) ? filesIn(entries) : Promise.resolve([...event.dataTransfer.files]));
};

for (const [id, route] of [["auto-tag", "tag"], ["prepare", "prepare"]]) {
  $(id).onclick = acting(async () => {
    if (!$("set-work").hidden) return;
    await saveAll();
    refusals = {};
    await ask("POST", `${setRoute(view.current.name)}/${route}`);
  });
}
$("set-work").querySelector("button").onclick = acting(() => (upload ? upload.stopping.abort() : ask("POST", `${setRoute(view.current.name)}/stop`)));
$("to-training").onclick = () => $("new-run").elements.name.focus();
$("delete-set").onclick = acting(async () => {
  await saveAll();
  await deleteWithUndo(setRoute(view.current.name), `Deleted the set ${view.current.name}`);
});

$("set-name").onkeydown = ({ key, isComposing, target }) => {
  if (key === "Escape") target.value = view.current.name ?? FIRST_NAME;
  if (["Enter", "Escape"].includes(key) && !isComposing) $("add-songs").focus();
};
$("set-name").onchange = async ({ target }) => {
  const asked = view.current;
  if (!asked.name) return; // The set is made with its first song.
  try {
    await saveAll();
    const { name } = await ask("PATCH", setRoute(asked.name), { name: target.value });
    await (view.current === asked ? view.open("set", name) : view.refresh());
  } catch (error) {
    target.value = view.current.name;
    showError(error);
  }
};

// Files may have been put in the folder meanwhile, or edited in another window.
addEventListener("focus", () => view.changes++);
