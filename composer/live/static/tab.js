import { $, clock, confirmed, element, request, showError, showLink, showUntrained, url } from "../shell/shell.js";
import { Player } from "./player.js";
import { drawTimeline } from "./timeline.js";

const RECONNECT_MS = 2000;
const SILENCE_MS = 3000; // The server speaks four times a second, so by then it hangs or its link is down.
const FADER_HOLD_MS = 1000; // A fader that was just moved is not pulled back by a status that is older.
const [LOWEST_HZ, OPEN_HZ] = [100, 20000];
const FIRST_WEIGHT = 0.5;
const PHASES = {
  warming: ["Warming up", "warn"],
  buffering: ["Buffering", "warn"],
  playing: ["Live", "good"],
  paused: ["Paused", "warn"],
  parked: ["Parked", "warn"],
  ending: ["Ending", "warn"],
  ended: ["Ended", ""],
};

const player = new Player();
let latest = null;
let movedAt = -Infinity;

const post = (route, body) => request(route, { method: "POST", body: JSON.stringify(body) });
const steer = (change) => post("steer", change).then(() => true, showError);
const move = (change) => steer(Number($("over").value) ? { ...change, over_s: Number($("over").value) } : change);

function put(id, text, tone = "") {
  if ($(id).textContent !== String(text)) $(id).textContent = text;
  $(id).className = tone;
}

function show(now) {
  latest = now;
  const failure = now.phase === "ended" && now.error; // Until then, the music goes on.
  showLink(...(failure ? ["Failed", "bad"] : (PHASES[now.phase] ?? [now.phase])));
  showUntrained(now.provenance.untrained);
  $("controls").disabled = now.phase === "ended";
  const tempo = now.bpm && `${Math.round(now.bpm)} bpm`;
  $("context").textContent = [clock(now.timeline.position_s), now.state, now.role, tempo].filter(Boolean).join(" · ");
  put("caption", failure || now.caption || "The first section is on its way");
  if (!now.bpm) $("beats").replaceChildren();
  showComing(now);
  showQueue(now);
  showAdapters(now);
  $("blend").hidden = !now.blend;
  put("buffer", `${Math.round(now.buffer_s)} s`, now.phase === "playing" && now.buffer_s < 5 ? "warn" : "");
  put("rtf", now.rtf?.toFixed(2) ?? "–", now.rtf > 1 ? "warn" : "");
  for (const count of ["fallback_loops", "worker_restarts", "underruns"]) put(count, now[count], now[count] ? "bad" : "");
  put("pause", now.phase === "paused" ? "Resume" : "Pause");
  put("duck", now.duck_s ? `Ducked ${Math.ceil(now.duck_s)} s` : "Duck 4 s", now.duck_s ? "warn" : "");
  for (const [id, field] of [["states", "state"], ["roles", "role"]]) {
    for (const button of $(id).children) {
      button.ariaPressed = button.value === now[field];
      button.ariaBusy = button.value === now.coming?.[field];
    }
  }
  if (performance.now() - movedAt > FADER_HOLD_MS) {
    $("gain").value = now.gain_db;
    $("filter").value = (100 * Math.log(now.lowpass_hz / LOWEST_HZ)) / Math.log(OPEN_HZ / LOWEST_HZ);
    $("intensity").value = 100 * now.intensity;
    $("weight").value = 100 * now.weight;
    $("scale").value = now.adapter_scale ?? 1;
    showFaders(now);
  }
  const faults = now.timeline.faults.slice(-3).reverse();
  $("faults").replaceChildren(...faults.map(({ at_s, text }) => element("li", {}, element("b", {}, clock(at_s)), text)));
  drawTimeline($("timeline"), now);
}

function showComing({ coming, phase, worker_ready }) {
  if (phase === "ending" || phase === "ended") putComing(phase === "ended" ? "The music has ended." : "The music is ending.");
  else if (!coming) putComing("Nothing is waiting to land.");
  else if (coming.in_s !== null) putComing(`Next: ${coming.text}`, `lands in ${Math.ceil(coming.in_s + player.lagS)} s`);
  else if (phase !== "playing") putComing(`Next: ${coming.text}`, "once the music plays");
  else if (!worker_ready) putComing(`Next: ${coming.text}`, "once the worker reloads");
  else putComing(`Next: ${coming.text}`, "but the run ends first");
}

// Under the caption's field and among the buttons, since a phone shows only one of them at a time.
function putComing(what, when = "") {
  for (const { children: [text, time] } of document.querySelectorAll(".coming")) {
    if (text.textContent !== what) text.textContent = what;
    time.textContent = when;
  }
}

// Replacing children that have not changed would close an open menu, and reset a list's scrolling.
function putChildren(id, tag, names) {
  if (JSON.stringify([...$(id).children].map((child) => child.textContent)) === JSON.stringify(names)) return;
  $(id).replaceChildren(...names.map((name) => element(tag, tag === "option" ? { value: name } : {}, name)));
}

function showQueue({ queue, scheduled }) {
  $("queue-group").hidden = !queue.length;
  putChildren("queue", "li", queue);
  put("scheduled", scheduled ? `Scheduled: ${scheduled.state} in ${clock(scheduled.in_s)}` : "", "muted");
}

function showAdapters({ adapters = [], adapter }) {
  $("adapters").hidden = !adapters.length;
  putChildren("adapter", "option", ["none", ...adapters]);
  if (document.activeElement !== $("adapter")) $("adapter").value = adapter ?? "none";
  $("scale").disabled = $("adapter").value === "none";
}

function showFaders({ gain_db, lowpass_hz, intensity, blend, weight, adapter_scale }) {
  const percent = (share) => `${Math.round(100 * share)}%`;
  $("intensity-text").textContent = $("intensity").ariaValueText = intensity === null ? "not set" : percent(intensity);
  $("weight-text").textContent = $("weight").ariaValueText = `${percent(weight)} ${blend ?? ""}`;
  $("scale-text").textContent = $("scale").ariaValueText = (adapter_scale ?? 1).toFixed(2);
  $("gain-text").textContent = $("gain").ariaValueText = `${gain_db > 0 ? "+" : ""}${Math.round(gain_db)} dB`;
  $("filter-text").textContent = $("filter").ariaValueText = lowpass_hz >= OPEN_HZ ? "off" : `${Math.round(lowpass_hz)} Hz`;
}

function showBeat({ beat, beats_per_bar }) {
  if ($("beats").children.length !== beats_per_bar) {
    $("beats").replaceChildren(...Array.from({ length: beats_per_bar }, () => element("i")));
  }
  [...$("beats").children].forEach((dot, index) => dot.classList.toggle("struck", index + 1 === beat));
}

function addButtons(id, field, names) {
  const timing = () => (field === "state" && $("request").checked ? { queue: true } : { at: $("at").value });
  const press = ({ target }) => steer({ [field]: target.value, ...timing() });
  $(id).replaceChildren(...names.map((value) => element("button", { value, onclick: press }, value)));
}

function lose(error) {
  $("controls").disabled = true;
  if (error?.status === 401) {
    showLink("Locked", "bad");
    put("context", "", "muted");
    put("caption", error.message);
    return;
  }
  if (latest?.phase !== "ended") {
    showLink("Reconnecting", "bad");
    putComing("The server does not answer.");
  }
  setTimeout(connect, RECONNECT_MS);
}

async function connect() {
  try {
    const score = await (await request("score")).json();
    $("states-group").hidden = !score.states.length;
    addButtons("states", "state", score.states);
    addButtons("roles", "role", ["auto", ...score.roles]);
    addButtons("events", "event", score.events);
  } catch (error) {
    return lose(error);
  }
  const socket = new WebSocket(url("events").href.replace(/^http/, "ws"));
  const hangUp = () => {
    clearTimeout(silence);
    socket.onclose = socket.onmessage = null; // Closing waits for the server, which may never answer.
    socket.close();
    lose();
  };
  let silence = setTimeout(hangUp, SILENCE_MS);
  socket.onclose = hangUp;
  socket.onmessage = ({ data }) => {
    clearTimeout(silence);
    silence = setTimeout(hangUp, SILENCE_MS);
    const event = JSON.parse(data);
    if (event.type === "now") show(event);
    if (event.type === "beat") setTimeout(showBeat, 1000 * (event.in_s + player.lagS), event);
  };
}

// One request is under way at a time, and the next takes the fader's latest place.
function fader(id, change) {
  let sending = false;
  $(id).oninput = async () => {
    movedAt = performance.now();
    showFaders(Object.assign(latest, change(Number($(id).value))));
    if (sending) return;
    sending = true;
    for (let sent; sent !== $(id).value; ) await move(change(Number((sent = $(id).value))));
    sending = false;
  };
}

fader("gain", (gain_db) => ({ gain_db }));
fader("intensity", (percent) => ({ intensity: percent / 100 }));
fader("weight", (percent) => ({ weight: percent / 100 }));
fader("scale", (adapter_scale) => ({ adapter_scale }));
fader("filter", (percent) => ({ lowpass_hz: Math.round(LOWEST_HZ * (OPEN_HZ / LOWEST_HZ) ** (percent / 100)) }));

$("listen").onclick = async () => {
  const over = player.playing ? player.stop() : player.play().catch(showError);
  $("listen").ariaPressed = player.playing;
  await over;
  $("listen").ariaPressed = player.playing;
};

$("compose").onsubmit = async (event) => {
  event.preventDefault();
  const [caption, how] = [$("new-caption").value, event.submitter?.value];
  const sent = how === "queue" ? steer({ caption, queue: true }) : move({ caption, ...(how === "blend" && { weight: FIRST_WEIGHT }) });
  if (await sent) $("new-caption").value = "";
};

$("clear").onclick = () => steer({ queue: false });
$("adapter").onchange = () => steer({ adapter: $("adapter").value });
$("duck").onclick = () => steer({ duck_s: 4 });
$("pause").onclick = () => steer({ paused: latest.phase !== "paused" });

confirmed($("end"), "Really end it?", () => post("stop", {}).catch(showError));

for (const [id, route] of [["mp3", "stream.mp3"], ["wav", "stream.wav"], ["now", "now"]]) $(id).href = url(route);
connect();
