// Moves the takes and sources that version 1 of the browser's store holds into the server's library.
//
// A record is dropped only once the library has given back the same bytes. It keeps its id, by which drafts, jobs and other takes
// name it, and which makes a second attempt harmless.

import { $, element, request } from "../shell/shell.js";
import { SAMPLER_CHOICES, addTake, fileUrl, notesOfFile } from "./library.js";
import { forget, read, recall, write } from "./store.js";

const RETRY_MS = 4000;

const time = (ms) => (ms ? new Date(ms).toISOString() : undefined);
const deletion = (id) => `deleted-${id}`; // a setting, which holds the time

function notesOf(store, { id, madeAt, name, extension, sourceId, warnings }) {
  if (store === "sources") return { id, made_at: time(madeAt), ...notesOfFile(name) };
  const lineage = { parent: sourceId, source: sourceId };
  return { id, made_at: time(madeAt), deleted_at: time(read(deletion(id))), extension, warnings, ...lineage, left_open: SAMPLER_CHOICES };
}

async function isSame(first, second) {
  const [a, b] = [new Uint8Array(await first.arrayBuffer()), new Uint8Array(await second.arrayBuffer())];
  let same = a.length === b.length;
  for (let index = 0; same && index < a.length; index++) same = a[index] === b[index];
  return same;
}

async function move(store, record) {
  const blob = new Blob([await record.blob.arrayBuffer()]); // Read first, so that a fault of the store is not taken for the network's.
  const take = await addTake(blob, notesOf(store, record), record.text);
  const isWhole = (await isSame(blob, await request(fileUrl(take, take.audio)))) && (!record.text || take.request === record.text);
  if (!isWhole) throw new Error("The library gave back other bytes.");
  await forget(store, record.id);
  if (store === "takes") write(deletion(record.id), null);
}

function offerDownload(record, error) {
  const name = record.name ?? `${record.id}.${record.extension}`;
  const files = [[name, record.blob], ...(record.text ? [[`${name}.json`, new Blob([record.text])]] : [])];
  const links = files.map(([download, blob]) => element("a", { download, href: URL.createObjectURL(blob) }, download));
  return element("p", {}, `This could not be moved to the library, and stays in this browser. ${error.message}`, ...links);
}

/** Resolves when all that can be moved has been. A source that is a copy of a take has its id, so the takes go first. */
export async function moveStoredTakes(onMoved) {
  const records = [];
  for (const store of ["takes", "sources"]) records.push(...(await recall(store)).map((record) => [store, record]));

  const left = [];
  for (const [index, [store, record]] of records.entries()) {
    $("moving").replaceChildren(`Moving this browser's takes to the library: ${index + 1} of ${records.length}`);
    for (;;) {
      const error = await move(store, record).catch((error) => error);
      if (!error?.unanswered) {
        if (error) left.push(offerDownload(record, error));
        break;
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
    onMoved();
  }
  $("moving").replaceChildren(...left);
}
