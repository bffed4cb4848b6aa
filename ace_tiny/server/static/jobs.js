// A job from its sending to its takes or its plan, as a card with progress and a way to cancel.
//
// The job's record is stored before anything is sent, and until its result is safe. The page chooses the job's id on the server,
// so any later page can ask what became of it, and can send it again without making two. The server puts the takes in the library
// itself, whether or not a page is open.

import { $, element, request, showError, url } from "../shell/shell.js";
import { inPageWords, markRefused } from "./form.js";
import { SAMPLER_CHOICES, addTake, findTake, json, parseRequest } from "./library.js";
import { forget, keep } from "./store.js";

const [POLL_MS, MAX_PAUSE_MS, ANSWER_MS] = [400, 4000, 15000];
const MAX_SENDS = 4; // The job may itself be what ends the server.
const PASSING = [undefined, 401, 408, 409, 502, 503, 504]; // No answer at all, and refusals that are no fault of the job's.

const failure = (message) => Object.assign(new Error(message), { status: 500 });
const unless404 = (otherwise) => (error) => (error.status === 404 ? otherwise(error) : Promise.reject(error));

function words({ stage, done, total, ahead }) {
  if (ahead) return `Waiting behind ${ahead} ${ahead === 1 ? "job" : "jobs"}`;
  return `${stage[0].toUpperCase()}${stage.slice(1)}${total ? `, ${Math.floor((100 * done) / total)}%` : ""}`;
}

export class Job {
  root = $("job-template").content.firstElementChild.cloneNode(true);
  #part = (selector) => this.root.querySelector(selector);
  #record;
  #hooks;

  /**
   * `record` is an order (see orders.js) with an `id`, and the form's `values` if it came from there. The hooks are
   * `onTakes(ids, record)`, `onReuse(values)`, `onPlan(plan, record)`, and `wantsPlan(record)` for whether to call that unasked.
   */
  constructor(record, hooks) {
    [this.#record, this.#hooks] = [record, hooks];
    this.#part("h3").textContent = record.title;
    this.#part(".cancel").onclick = () => this.#cancel();
    this.#show({ stage: "sending" });
    $("jobs").append(this.root);
  }

  async start() {
    await this.#update({});
    await this.resume(false);
  }

  async resume(mayBeSent = true) {
    for (let failures = 0; this.root.isConnected; mayBeSent = true) {
      if (this.#record.error) return this.#showFailure();
      if (this.#record.plan) return this.#offerPlan();
      try {
        await (mayBeSent ? this.#advance() : this.#send());
        failures = 0;
      } catch (error) {
        if (!PASSING.includes(error.status)) return this.#fail(error.message);
        this.#show({ stage: error.status && error.status !== 409 ? `${error.message} Trying again` : "reconnecting" });
        failures++;
      }
      if (!this.#record.plan) await new Promise((resolve) => setTimeout(resolve, Math.min(POLL_MS * 1.5 ** failures, MAX_PAUSE_MS)));
    }
  }

  /** Planning and then composing are two jobs on the server. */
  get #id() {
    return this.#record.planned ? [...this.#record.id].reverse().join("") : this.#record.id;
  }

  async #advance() {
    const { cancelling, route, fields, sends = 0 } = this.#record;
    const options = { method: cancelling ? "POST" : "GET", signal: AbortSignal.timeout(ANSWER_MS) };
    const job = await json(`job?id=${this.#id}${cancelling ? "&cancel=1" : ""}`, options).catch(
      unless404((error) => ({ status: "unknown", error: error.message })),
    );
    if (job.status === "running") return this.#show(job);
    if (job.status === "done" && route === "synth") return this.#collect(job);
    if (job.status === "cancelled" || this.#record.cancelling) return this.#close();
    if (job.status === "done") return this.#readPlan(job);
    if (job.status === "failed" || !fields) throw failure(job.error);

    // The server has forgotten the job, but may have finished it first.
    const ids = Array.from({ length: fields.synth_batch_size || 1 }, (_, number) => `${this.#id}-${number}`);
    if (route === "synth" && (await findTake(ids.at(-1)).catch(unless404(() => null)))) return this.#finish(ids);
    if (sends >= MAX_SENDS) throw failure(`The server has lost this job ${sends} times. See its log.`);
    await this.#send();
  }

  async #send() {
    const { route, fields, sourceId, referenceId, parentId, name, sends = 0 } = this.#record;
    this.#show({ stage: sends ? "the server has lost this job, so it is being sent again" : "sending" });
    const links = { source: sourceId, ...(route === "synth" && { keep: 1, reference: referenceId, parent: parentId, name }) };
    const query = new URLSearchParams(Object.entries({ id: this.#id, ...links }).filter(([, value]) => value));
    const body = JSON.stringify({ ...fields, peak_clip: null }); // A take keeps the level that it was made at.
    await json(`${route}?${query}`, { method: "POST", body, signal: AbortSignal.timeout(4 * ANSWER_MS) });
    await this.#update({ sends: sends + 1 });
  }

  async #readPlan({ files, warnings = [] }) {
    const [plan] = parseRequest(await (await this.#file(files[0])).text());
    await this.#update(this.#record.showsPlan ? { plan, warnings } : { route: "synth", fields: plan, planned: true, sends: 0, warnings });
  }

  /** A plan takes the place of what is in the form. If that has changed since, the plan waits to be asked for. */
  #offerPlan() {
    const use = () => (this.#hooks.onPlan(this.#record.plan, this.#record), this.#showWarnings(), this.#close());
    if (this.#hooks.wantsPlan(this.#record)) return use();
    this.#showChoice("waiting", "The plan is ready. Your draft will be set aside for it.", "Use the plan", use);
  }

  /** The planner's. Those of a take are kept with it. */
  #showWarnings() {
    if (this.#record.warnings?.length) showError(this.#record.warnings.map(inPageWords).join(" "));
  }

  #fileRoute = (name) => `job?id=${this.#id}&result=1&file=${name}`;

  /** A file that has gone since the job was seen to be done is asked for anew, as after a break in the network. */
  async #file(name) {
    return (await request(this.#fileRoute(name)).catch(unless404((error) => Promise.reject(new Error(error.message))))).blob();
  }

  /** A track that the server could not keep, as on a full disk, can be downloaded while it is offered to the library again. */
  async #collect({ files, takes = [] }) {
    const unkept = files.filter((file) => /\.(wav|mp3)$/.test(file)).slice(takes.length);
    if (unkept.length && this.#record.cancelling) return this.#close();
    if (unkept.length && !this.#part(".files a")) {
      this.#part(".files").append(...unkept.map((name) => element("a", { href: url(this.#fileRoute(name)), download: name }, `Download ${name}`)));
    }
    for (const file of unkept) {
      const [[number, extension], { name, fields, sourceId, referenceId, parentId }] = [file.split("."), this.#record];
      const links = { parent: parentId || sourceId || null, source: sourceId || null, reference: referenceId || null };
      const asked = { extend: fields?.extend, left_open: SAMPLER_CHOICES.filter((each) => !fields?.[each]) };
      const notes = { id: `${this.#id}-${number}`, name, extension, ...links, ...asked };
      takes.push((await addTake(await this.#file(file), notes, await (await this.#file(`${number}.json`)).text())).id);
    }
    await this.#finish(takes);
  }

  async #finish(ids) {
    await this.#hooks.onTakes(ids, this.#record);
    this.#showWarnings();
    await this.#close();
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
    const [bar, { cancelling }] = [this.#part("progress"), this.#record];
    if (step.total && !cancelling) bar.value = step.done / step.total;
    else bar.removeAttribute("value");
    this.#part(".stage").textContent = cancelling ? "Not cancelled yet: waiting for the server to answer" : words(step);
  }

  async #fail(message) {
    if (this.#record.values) markRefused(message);
    await this.#update({ error: inPageWords(message) });
    this.#showFailure();
  }

  #showFailure() {
    const { error, values } = this.#record;
    this.#showChoice("failed", error, "Reuse", values && (() => this.#hooks.onReuse(values)));
  }

  /** The job has ended, and its card stays until it is dismissed. */
  #showChoice(state, message, label, act) {
    this.root.classList.add(state);
    this.#part("progress").hidden = true;
    this.#part(".stage").textContent = $("news").textContent = message;
    Object.assign(this.#part(".reuse"), { hidden: !act, textContent: label, onclick: act });
    Object.assign(this.#part(".cancel"), { textContent: "Dismiss", onclick: () => this.#close() });
  }

  #cancel() {
    this.#update({ cancelling: true });
    this.#show({});
  }
}
