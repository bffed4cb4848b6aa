// The Studio's player, for songs and previews. The server draws each waveform from the whole file, so they are asked for in turn.

import { url } from "../shell/shell.js";
import { Player } from "../tab/player.js";
import { ask } from "./api.js";

let queue = Promise.resolve();

/** It plays at once, and its waveform follows. */
export function playerOf(route, waveformRoute, seconds) {
  const player = new Player({ url: url(route), seconds, peaks: new Float32Array(1) });
  queue = queue.then(() => player.root.isConnected && draw(player, waveformRoute)).catch(() => {}); // Then it stays flat.
  return player;
}

async function draw(player, route) {
  const { seconds, peaks } = await ask("GET", route);
  Object.assign(player, { seconds, peaks: Float32Array.from(atob(peaks), (peak) => peak.charCodeAt(0) / 255) });
  player.root.querySelector("canvas").ariaValueMax = Math.round(seconds);
  player.mark(null);
}
