// The server's library, as calls. A take is what `GET /library/ID` describes, with its request parsed into `fields`.

import { request, url } from "../shell/shell.js";

const MAX_BYTES = 255 * 2 ** 20;

export const SAMPLER_CHOICES = ["inference_steps", "guidance_scale", "shift", "solver"]; // The model makes them if a request does not.

export const json = async (route, options) => (await request(route, options)).json();

const isInexact = (value) => typeof value === "number" && value > Number.MAX_SAFE_INTEGER;

/** A seed may have more digits than a number holds, and then stays text, which the server takes too. */
export const parseRequest = (text) => JSON.parse(text, (_, value, context) => (isInexact(value) && context?.source) || value);

function parsed(take) {
  const peaks = Float32Array.from(atob(take.peaks), (peak) => peak.charCodeAt(0) / 255);
  return { ...take, peaks, url: fileUrl(take, take.audio), fields: take.request === null ? null : parseRequest(take.request) };
}

export const fileUrl = ({ id }, name) => url(`library/${id}/${name}`).href;
export const findTake = async (id) => parsed(await json(`library/${encodeURIComponent(id)}`));
export const changeTake = async (id, change) => parsed(await json(`library/${id}`, { method: "PATCH", body: JSON.stringify(change) }));
export const eraseTake = (id) => request(`library/${id}`, { method: "DELETE" });

export async function listTakes(query) {
  const listing = await json(`library?${new URLSearchParams(query)}`);
  return { ...listing, takes: listing.takes.map(parsed) };
}

/** `text` is its request. It goes as a file, since a form rewrites the line breaks of a string. */
export async function addTake(audio, notes, text) {
  const body = new FormData();
  body.append("take", new Blob([JSON.stringify(notes)]));
  if (text) body.append("request", new Blob([text]));
  body.append("audio", audio);
  return parsed(await json("library", { method: "POST", body }));
}

/** What the library should note of a recording with this file name. */
export function notesOfFile(name) {
  return { name: [...name.toWellFormed()].slice(0, 200).join(""), extension: name.toLowerCase().match(/\.([a-z0-9]{1,5})$/)?.[1] };
}

export async function uploadFile(file) {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over the limit of 255 MB. Save it as FLAC, or cut it shorter.`);
  return addTake(file, notesOfFile(file.name)).catch((error) => {
    throw new Error(error.message.replace("the part `audio`", () => file.name));
  });
}
