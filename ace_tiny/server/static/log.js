// The server's log. It is read only while it is unfolded.

import { $, url } from "../shell/shell.js";

const MAX_LINES = 1000;
const RETRY_MS = 3000;
const text = $("log").querySelector("pre");

let stream = null;
let atEnd = true;

function follow() {
  stream?.close();
  stream = $("log").open ? new EventSource(url("logs")) : null;
  if (!stream) return;
  const mine = stream;
  mine.onopen = () => text.replaceChildren(); // Each connection starts with the last lines again.
  mine.onerror = () => mine.readyState === EventSource.CLOSED && setTimeout(() => mine === stream && follow(), RETRY_MS);
  mine.onmessage = ({ data }) => {
    text.append(`${data}\n`);
    if (text.childNodes.length > MAX_LINES) text.firstChild.remove();
    if (atEnd) requestAnimationFrame(() => (text.scrollTop = text.scrollHeight));
  };
}

text.onscroll = () => (atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 20);
$("log").ontoggle = follow;
