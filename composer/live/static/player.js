// Plays stream.wav through Web Audio. An <audio> element would lag by seconds, and a gesture must be heard at once.

import { request } from "../shell/shell.js";

const RATE = 48000;
const HEADER_BYTES = 44;
const FRAME_BYTES = 4;
const LEAD_SAMPLES = 0.3 * RATE;
const MAX_LEAD_SAMPLES = 1.5 * RATE;

export class Player {
  #abort = null;
  #context = null;
  #next = 0; // the sample of the context's clock at which the queue ends

  get playing() {
    return this.#abort !== null;
  }

  /** How far what is heard lies behind the stream. */
  get lagS() {
    return this.playing ? Math.max(0, this.#next / RATE - this.#context.currentTime) : 0;
  }

  /** Resolves when the stream ends or `stop` is called. */
  async play() {
    if (navigator.audioSession) navigator.audioSession.type = "playback"; // or an iPhone's ring switch mutes it
    const abort = (this.#abort = new AbortController());
    const context = (this.#context = new AudioContext({ sampleRate: RATE }));
    this.#next = 0;
    try {
      const reader = (await request("stream.wav", { signal: abort.signal })).body.getReader();
      let rest = new Uint8Array();
      let skip = HEADER_BYTES;
      for (let part; !(part = await reader.read()).done; ) {
        const fresh = part.value.subarray(skip);
        skip = Math.max(0, skip - part.value.length);
        const bytes = new Uint8Array(rest.length + fresh.length);
        bytes.set(rest);
        bytes.set(fresh, rest.length);
        const frames = Math.floor(bytes.length / FRAME_BYTES);
        rest = bytes.subarray(frames * FRAME_BYTES);
        if (frames) this.#queue(new Int16Array(bytes.buffer, 0, 2 * frames));
      }
      await new Promise((resolve) => setTimeout(resolve, 1000 * this.lagS));
    } catch (error) {
      if (!abort.signal.aborted) throw error instanceof TypeError ? new Error("The stream broke off. Press Listen again.") : error;
    } finally {
      context.close();
      if (this.#abort === abort) this.#abort = null;
    }
  }

  stop() {
    this.#abort?.abort();
    this.#abort = null;
  }

  #queue(samples) {
    const context = this.#context;
    const now = Math.ceil(context.currentTime * RATE);
    if (this.#next - now > MAX_LEAD_SAMPLES) return; // What piled up in a stall is skipped, and adds no lasting delay.
    if (this.#next <= now) this.#next = now + LEAD_SAMPLES;
    const buffer = context.createBuffer(2, samples.length / 2, RATE);
    for (const channel of [0, 1]) {
      const out = buffer.getChannelData(channel);
      for (let index = 0; index < out.length; index++) out[index] = samples[2 * index + channel] / 32768;
    }
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.start(this.#next / RATE);
    this.#next += buffer.length;
  }
}
