// What outlasts the page. Unfinished jobs are in IndexedDB, each with an `id` and a `madeAt`. The stores "takes" and "sources"
// are only read, by migration.js.
// Small settings are in Web Storage, whose writes are done before a reload can begin.

import { showError } from "../shell/shell.js";

const VERSION = 1;
const PREFIX = "ace-tiny-studio";
const NO_ROOM = "This browser cannot keep your draft and waiting jobs, so leave this page open. Finished takes are safe in the library.";

function open(name, stores) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open(name, VERSION);
    opening.onupgradeneeded = () => stores.forEach((store) => opening.result.createObjectStore(store, { keyPath: "id" }));
    Object.assign(opening, { onsuccess: () => resolve(opening.result), onerror: () => reject(opening.error) });
  });
}

const studio = open(PREFIX, ["takes", "jobs"]);
const databases = { takes: studio, jobs: studio, sources: open(`${PREFIX}-sources`, ["sources"]) };

/** The result of `act`, or undefined if the browser refuses. */
async function use(name, act) {
  try {
    const transaction = (await databases[name]).transaction(name, "readwrite");
    const asked = act(transaction.objectStore(name));
    transaction.commit();
    await new Promise((oncomplete, onabort) => Object.assign(transaction, { oncomplete, onabort }));
    return asked.result;
  } catch {
    showError(NO_ROOM);
  }
}

export const newId = () => [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
export const keep = (name, record) => use(name, (store) => store.put(record));
export const forget = (name, id) => use(name, (store) => store.delete(id));
export const recall = async (name) => ((await use(name, (store) => store.getAll())) ?? []).sort((a, b) => a.madeAt - b.madeAt);

/** `storage` is "localStorage", which all tabs share, or "sessionStorage", which is this tab's. */
export function read(key, storage = "localStorage") {
  try {
    return JSON.parse(window[storage].getItem(`${PREFIX}-${key}`));
  } catch {
    return null;
  }
}

/** A `value` of null removes the setting. */
export function write(key, value, storage = "localStorage") {
  try {
    if (value === null) window[storage].removeItem(`${PREFIX}-${key}`);
    else window[storage].setItem(`${PREFIX}-${key}`, JSON.stringify(value));
  } catch {
    showError(NO_ROOM);
  }
}
