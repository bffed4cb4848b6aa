// A job from its sending to its takes, as a card with progress and a way to cancel.
//
// The job's record is stored before anything is sent, and until its takes are stored. The page chooses the job's id on the server,
// so any later page can ask what became of it, and can send it again without making two.

import { $, request } from "../shell/shell.js";
import { inPageWords, markRefused } from "./form.js";
import { flatOutline, outline } from "./player.js";
import { keepSource } from "./source.js";
import { find, forget, keep } from "./store.js";
import { hasTake } from "./takes.js";

const [POLL_MS, MAX_PAUSE_MS, ANSWER_MS] = [400, 4000, 15000];
const MAX_SENDS = 4; // The job may itself be what ends the server.
const PASSING = [undefined, 401, 408, 409, 502, 503, 504]; // No answer at all, and refusals that are no fault of the job's.

const json = async (route, options) => (await request(route, options)).json();

function words({ stage, done, total, ahead }) {
  if (ahead) return `Waiting behind ${ahead} ${ahead === 1 ? "job" : "jobs"}`;
  return `${stage[0].toUpperCase()}${stage.slice(1)}${total ? `, ${Math.floor((100 * done) / total)}%` : ""}`;
}

export class Job {
  root = $("job-template").content.firstElementChild.cloneNode(true);
  #button = this.root.querySelector(".cancel");
  #abort = new AbortController();
  #record;
  #onTake;
  #source;

  /** `record` has an `id`, a `title`, a `route`, the request's `fields`, and the form's `values`. */
  constructor(record, { onTake, onReuse }) {
    [this.#record, this.#onTake] = [record, onTake];
    this.root.querySelector("h3").textContent = record.title;
    this.root.querySelector(".reuse").onclick = () => onReuse(record.values);
    this.#button.onclick = () => this.#cancel();
    this.#show({ stage: "sending" });
    $("jobs").append(this.root);
  }

  async start(source) {
    this.#source = source;
    await Promise.all([this.#update({}), source && keepSource(source)]);
    await this.resume(false);
  }

  async resume(mayBeSent = true) {
    if (this.#record.error) return this.#showFailure();
    for (let failures = 0; this.root.isConnected; mayBeSent = true) {
      try {
        await (mayBeSent ? this.#advance() : this.#send());
        failures = 0;
      } catch (error) {
        if (!PASSING.includes(error.status)) return this.#fail(error.message);
        this.#show({ stage: error.status && error.status !== 409 ? `${error.message} Trying again` : "reconnecting" });
        failures++;
      }
      await new Promise((resolve) => setTimeout(resolve, Math.min(POLL_MS * 1.5 ** failures, MAX_PAUSE_MS)));
    }
  }

  /** Planning and then composing are two jobs on the server. */
  get #id() {
    return this.#record.planned ? [...this.#record.id].reverse().join("") : this.#record.id;
  }

  async #advance() {
    const { cancelling, fields, sends = 0 } = this.#record;
    const options = { method: cancelling ? "POST" : "GET", signal: AbortSignal.timeout(ANSWER_MS) };
    const job = await json(`job?id=${this.#id}${cancelling ? "&cancel=1" : ""}`, options).catch((error) => {
      if (error.status !== 404) throw error;
      return { status: "unknown", error: error.message };
    });
    if (job.status === "running") return this.#show(job);
    if (job.status === "done" && this.#record.route === "synth") return this.#collect(job);
    if (job.status === "cancelled" || this.#record.cancelling) return this.#close();
    if (job.status === "done") return this.#compose(job);
    if (job.status === "failed" || !fields) throw Object.assign(new Error(job.error), { status: 500 });
    if (sends >= MAX_SENDS) throw Object.assign(new Error(`The server has lost this job ${sends} times. See its log.`), { status: 500 });
    await this.#send();
  }

  async #send() {
    const { route, fields, sourceId, sends = 0 } = this.#record;
    this.#show({ stage: sends ? "the server has lost this job, so it is being sent again" : "sending" });
    const [body, source] = [new FormData(), this.#source ?? (await find("sources", sourceId))];
    if (sourceId && !source) throw Object.assign(new Error("This browser could not keep the source. Upload it again."), { status: 400 });
    body.append("request", JSON.stringify({ ...fields, peak_clip: null })); // A take keeps the level that it was made at.
    if (source) body.append("audio", source.blob);
    // Only an upload is broken off. A short request that is under way could otherwise arrive after its own cancel.
    const signal = source ? this.#abort.signal : AbortSignal.timeout(4 * ANSWER_MS);
    await json(`${route}?id=${this.#id}`, { method: "POST", body, signal });
    await this.#update({ sends: sends + 1 });
  }

  async #compose({ files, warnings }) {
    const [fields] = JSON.parse(await (await this.#file(files[0])).text());
    await this.#update({ route: "synth", fields, planned: true, sends: 0, warnings });
  }

  /** A file that has gone since the job was seen to be done is asked for anew, as after a break in the network. */
  async #file(name) {
    const response = await request(`job?id=${this.#id}&result=1&file=${name}`).catch((error) => {
      throw error.status === 404 ? new Error(error.message) : error;
    });
    return response.blob();
  }

  async #collect({ files, warnings = [] }) {
    this.#show({ stage: "fetching" });
    let stored = true;
    for (const name of files.filter((file) => /\.(wav|mp3)$/.test(file))) {
      const [number, extension] = name.split(".");
      const id = `${this.#record.id}-${number}`;
      if (hasTake(id)) continue;
      const [blob, text] = [await this.#file(name), await (await this.#file(`${number}.json`)).text()];
      const shape = await outline(blob).catch(() => flatOutline(JSON.parse(text).duration));
      const take = { id, madeAt: Date.now(), blob, extension, text, ...shape, sourceId: this.#record.sourceId };
      take.warnings = [...(this.#record.warnings ?? []), ...warnings].map(inPageWords);
      if (!(await keep("takes", take))) stored = false;
      this.#onTake(take, stored && this.#record.values);
      $("news").textContent = `A take is ready: ${this.#record.title}`;
    }
    if (stored) await this.#close();
    else this.root.remove(); // The record stays, so that the next page fetches the takes again.
  }

  #update(changes) {
    return keep("jobs", Object.assign(this.#record, changes));
  }

  async #close() {
    await forget("jobs", this.#record.id);
    if (this.root.contains(document.activeElement)) $("make").focus({ preventScroll: true });
    this.root.remove();
  }

  #show(step) {
    const [bar, { cancelling }] = [this.root.querySelector("progress"), this.#record];
    if (step.total && !cancelling) bar.value = step.done / step.total;
    else bar.removeAttribute("value");
    this.root.querySelector(".stage").textContent = cancelling ? "Not cancelled yet: waiting for the server to answer" : words(step);
  }

  async #fail(message) {
    markRefused(message);
    await this.#update({ error: inPageWords(message) });
    $("news").textContent = this.#record.error;
    this.#showFailure();
  }

  #showFailure() {
    this.root.classList.add("failed");
    this.root.querySelector("progress").hidden = true;
    this.root.querySelector(".reuse").hidden = !this.#record.values;
    this.root.querySelector(".stage").textContent = this.#record.error;
    Object.assign(this.#button, { textContent: "Dismiss", onclick: () => this.#close() });
  }

  #cancel() {
    this.#update({ cancelling: true });
    this.#abort.abort();
    this.#show({});
  }
}
