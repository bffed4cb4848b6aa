// The sections scroll past a playhead that stands still. Under them is the buffer's level.

import { clock } from "../shell/shell.js";

const PLAYHEAD = 0.45; // of the width
const [LANE_TOP, LANE_HEIGHT, CHART_TOP, AXIS_HEIGHT] = [14, 52, 80, 20];

export function drawTimeline(canvas, { timeline, buffer_s, coming }) {
  const { clientWidth: width, clientHeight: height } = canvas;
  if (!width) return;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const now = timeline.position_s;
  const spanS = width < 560 ? 90 : 160;
  const x = (seconds) => width * (PLAYHEAD + (seconds - now) / spanS);
  const floor = height - AXIS_HEIGHT;
  const ink = (name, alpha = 1) => {
    pen.fillStyle = pen.strokeStyle = style.getPropertyValue(`--${name}`);
    pen.globalAlpha = alpha;
  };
  const write = (wordings, left, top, room = width - left, weight = 400) => {
    pen.font = `${weight} 12px ${style.fontFamily}`;
    pen.fillText(wordings.find((text) => pen.measureText(text).width <= room) ?? "", left, top);
  };
  pen.scale(devicePixelRatio, devicePixelRatio);

  for (let second = Math.max(0, 30 * Math.floor((now - spanS) / 30)); x(second) < width; second += 30) {
    ink("line");
    pen.fillRect(x(second), CHART_TOP, 1, floor - CHART_TOP + 4);
    ink("muted");
    write([clock(second)], x(second) + 4, height - 4);
  }
  ink("line");
  pen.fillRect(0, floor, width, 1);

  for (const { start_s, end_s, role, state, rtf } of timeline.sections) {
    const [left, right] = [x(start_s) + 1, x(end_s) - 1];
    if (right <= left) continue;
    pen.beginPath();
    pen.roundRect(left, LANE_TOP, right - left, LANE_HEIGHT, 8);
    ink(end_s <= now ? "muted" : start_s <= now ? "accent" : "cool", 0.22);
    pen.fill();
    const textLeft = Math.max(left, 0) + 8;
    const room = Math.min(right, width) - textLeft - 4;
    ink("text");
    write(state ? [`${state} · ${role}`, state] : [role], textLeft, LANE_TOP + 22, room, 600);
    ink(rtf > 1 ? "warn" : "muted");
    write(rtf === null ? ["from the bank", "bank"] : [`RTF ${rtf.toFixed(2)}`, rtf.toFixed(2)], textLeft, LANE_TOP + 40, room);
  }

  const levels = [...timeline.buffer, [now, buffer_s]];
  const most = Math.max(60, ...levels.map(([, level]) => level));
  const y = (level) => floor - (level / most) * (floor - CHART_TOP);
  pen.beginPath();
  for (const [second, level] of levels) pen.lineTo(x(second), y(level));
  ink("good");
  pen.lineWidth = 1.5;
  pen.stroke();
  write([`${Math.round(buffer_s)} s buffered`], x(now) + 8, Math.min(floor - 6, y(buffer_s) + 8));
  pen.lineTo(x(now), floor);
  pen.lineTo(x(levels[0][0]), floor);
  ink("good", 0.14);
  pen.fill();

  const mark = (seconds, name) => {
    ink(name);
    pen.beginPath();
    for (const [across, down] of [[-5, 2], [5, 2], [0, 11]]) pen.lineTo(x(seconds) + across, down);
    pen.fill();
  };
  for (const fault of timeline.faults) mark(fault.at_s, "bad");
  if (coming?.in_s) mark(now + coming.in_s, "accent");
  ink("text");
  pen.fillRect(x(now) - 1, LANE_TOP - 4, 2, floor - LANE_TOP + 4);
}
