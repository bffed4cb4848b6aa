// What both tabs share. Text reaches the page only as text nodes, never as markup.

const TOAST_MS = 8000;
const CONFIRM_MS = 6000;
const REPEAT_MS = 700; // longer than a double tap, and than the wait before a held key repeats
const token = new URLSearchParams(location.search).get("token");

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** A route's URL with the token in it, for audio, downloads and WebSockets, which cannot send a header. */
export function url(route) {
  const address = new URL(route, location.href);
  if (token) address.searchParams.set("token", token);
  return address;
}

/** `fetch`, which throws the server's own message if it refuses. */
export async function request(route, options = {}) {
  const response = await fetch(url(route), options).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw Object.assign(new Error("The server does not answer. Check that it is running."), { unanswered: true });
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The server answered ${response.status}.`), { status: response.status });
}

let toastTimer;
export function showError(error) {
  $("toast").textContent = error.message ?? error;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").textContent = ""), TOAST_MS);
}

/** The badge in the top bar. `tone` is "good", "warn", "bad" or "". */
export function showLink(text, tone = "") {
  if ($("link").textContent !== text) $("link").textContent = text;
  $("link").className = `badge ${tone}`;
}

export function showUntrained(untrained) {
  $("untrained").hidden = !untrained;
}

/** A test of whether an event only repeats the one before it, as in a double click, a double tap or a held key. */
export function repeats() {
  let last = -Infinity;
  return ({ timeStamp, detail }) => {
    const soon = timeStamp - last < REPEAT_MS;
    last = timeStamp;
    return soon || detail > 1;
  };
}

/** The first press asks `question`, and a second one acts if it comes after a pause. */
export function confirmed(button, question, act) {
  const label = button.textContent;
  const arm = (armed) => (button.textContent = button.classList.toggle("armed", armed) ? question : label);
  const isRepeat = repeats();
  let timer;
  button.onclick = (event) => {
    if (isRepeat(event)) return;
    const answered = button.classList.contains("armed");
    clearTimeout(timer);
    arm(!answered);
    if (answered) act();
    else timer = setTimeout(arm, CONFIRM_MS, false);
  };
}

export function clock(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const two = (number) => String(number).padStart(2, "0");
  const minutes = Math.floor(whole / 60);
  return `${minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${two(minutes % 60)}`}:${two(whole % 60)}`;
}

const tabs = [...document.querySelectorAll("[role=tab]")];

function select(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    $(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
  chosen.focus();
}

tabs.forEach((tab, index) => {
  tab.onclick = () => select(tab);
  tab.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) select(tabs.at((index + step) % tabs.length));
  };
});
