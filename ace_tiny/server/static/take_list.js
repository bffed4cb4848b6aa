// The list of the library's takes: its search, its views and a take's lineage.

import { $, showError } from "../shell/shell.js";
import { listTakes, uploadFile } from "./library.js";
import { takeFiles } from "./sounds.js";
import { TakeCard, isTyping } from "./takes.js";

const [PAGE_TAKES, MAX_PAGE_TAKES] = [20, 500];
const SEARCH_MS = 150;
const READY_MS = 15_000;
const NOTHING = {
  all: "Describe some music, and your takes will gather here.",
  favourites: "Press the star on a take to find it here.",
  uploads: "Drop recordings here, to extend or cover them, or to borrow their timbre.",
  trash: "A deleted take waits here for 30 days.",
};

const cards = new Map(); // by id
const view = () => $("views").querySelector(":checked").value;

let hooks;
let family = null; // the take whose lineage is shown
let wanted = PAGE_TAKES;
let latest = null; // the refresh that counts

export function openList(takeHooks) {
  hooks = { ...takeHooks, kin: showFamily, onErased };
  refresh();
}

/** Ask the server again. Cards that stay are not touched, so their sound and their focus go on. */
export function refresh(anew = false) {
  const mine = (latest = fetchListing().then(
    (listing) => (mine === latest ? show(listing, anew) : latest),
    (error) => {
      if (error.status === 404 && family) return showFamily(null);
      if (!error.unanswered) showError(error);
    },
  ));
  return mine;
}

async function fetchListing() {
  const query = family ? { family: family.id } : { view: view(), q: $("search").value };
  const takes = [];
  for (;;) {
    const listing = await listTakes({ ...query, offset: takes.length, limit: Math.min(wanted - takes.length, MAX_PAGE_TAKES) });
    takes.push(...listing.takes);
    if (takes.length >= Math.min(wanted, listing.total) || !listing.takes.length) return { ...listing, takes };
  }
}

function show({ takes, total, folder, unreadable }, anew) {
  const listed = new Set(takes.map((take) => take.id));
  for (const [id, card] of cards) {
    const isInUse = card.player.playing || (!anew && (card.lingers || card.root.contains(document.activeElement)));
    if ((!listed.has(id) && !isInUse) || (anew && card.lingers)) (card.close(), cards.delete(id));
  }
  for (const take of takes) {
    if (cards.has(take.id)) cards.get(take.id).show(take);
    else cards.set(take.id, new TakeCard(take, hooks));
    cards.get(take.id).root.classList.toggle("current", take.id === family?.id);
  }
  arrange([...listed].map((id) => cards.get(id).root));

  const query = $("search").value.trim();
  $("count").textContent = `${total.toLocaleString("en")} ${total === 1 ? "take" : "takes"}`;
  Object.assign($("no-takes"), { hidden: cards.size > 0, textContent: query ? `No take here has “${query}”.` : NOTHING[view()] });
  $("show-more").hidden = takes.length >= total;
  $("unreadable").textContent = unreadable.join(" ");
  $("folder").textContent = `The library is kept in ${folder}`;
}

/** Put the nodes in this order, moving as few as may be. Others keep their places. */
function arrange(nodes) {
  const placed = new Set(nodes);
  let next = $("takes").firstElementChild;
  for (const node of nodes) {
    if (!node.isConnected) {
      $("takes").insertBefore(node, next);
      continue;
    }
    while (next && !placed.has(next)) next = next.nextElementSibling;
    if (node === next) next = next.nextElementSibling;
    else $("takes").insertBefore(node, next);
  }
}

function filter() {
  wanted = PAGE_TAKES;
  return refresh(true);
}

async function showFamily(take) {
  const before = family;
  family = take;
  [$("filters").hidden, $("family").hidden] = [Boolean(take), !take];
  $("family").querySelector("p").textContent = take ? `The lineage of “${take.title}”` : "";
  if (take) wanted = Math.max(wanted, 5 * PAGE_TAKES);
  await refresh(true);
  (cards.get((take ?? before)?.id) ?? $("search")).focus();
}

function onErased(card) {
  card.close();
  cards.delete(card.take.id);
  refresh().then(() => (cards.values().next().value ?? $("search")).focus({ preventScroll: true }));
}

function isInSight(node) {
  const { top } = node.getBoundingClientRect();
  return top > 0 && top < innerHeight - 100;
}

let readyTimer;

/** Show new takes. If they are out of sight, offer a way to them. */
export async function announce(ids, title) {
  await refresh();
  const id = ids.at(-1);
  $("news").textContent = $("ready").querySelector("p").textContent = `Ready: ${title}`;
  $("ready").hidden = cards.has(id) && isInSight(cards.get(id).root);
  $("ready").querySelector("button").onclick = async () => {
    $("ready").hidden = true;
    if (!cards.has(id)) {
      [$("search").value, $("views").querySelector("input").checked] = ["", true];
      await showFamily(null);
    }
    cards.get(id)?.focus();
  };
  clearTimeout(readyTimer);
  readyTimer = setTimeout(() => ($("ready").hidden = !$("ready").contains(document.activeElement) || $("ready").hidden), READY_MS);
}

export async function focusSearch() {
  if (family) await showFamily(null);
  $("search").focus();
  $("search").select();
}

let searchTimer;
$("search").oninput = () => (clearTimeout(searchTimer), (searchTimer = setTimeout(filter, SEARCH_MS)));
$("views").onchange = filter;
$("family").querySelector("button").onclick = () => showFamily(null);
$("show-more").onclick = async () => {
  const last = $("takes").lastElementChild;
  wanted += PAGE_TAKES;
  await refresh();
  cardAt(last.nextElementSibling)?.focus();
};

const cardAt = (node) => [...cards.values()].find((card) => card.root === node);

$("library").onkeydown = (event) => {
  const [{ key, target }, here] = [event, event.target.closest(".take")];
  if (key === "Escape" && family && !isTyping(event)) return void showFamily(null);
  let next;
  if (target === $("search") && key === "ArrowDown") next = cardAt($("takes").firstElementChild);
  else if (!here || isTyping(event) || target.matches("pre")) return;
  else if (key === "ArrowDown") next = cardAt(here.nextElementSibling) ?? $("show-more");
  else if (key === "ArrowUp") next = cardAt(here.previousElementSibling) ?? $("search");
  if (!next) return;
  event.preventDefault();
  next.focus();
};

takeFiles($("library"), $("import"), true, async (files) => {
  const refusals = [];
  for (const [index, file] of files.entries()) {
    $("count").textContent = `Uploading ${index + 1} of ${files.length}`;
    const take = await uploadFile(file).catch((error) => void refusals.push(error.message));
    await (take ? announce([take.id], take.title) : refresh());
  }
  showError(refusals.join(" "));
});

document.addEventListener("library-changed", () => refresh());
document.addEventListener("visibilitychange", () => document.hidden || refresh()); // Another tab may have changed it.
