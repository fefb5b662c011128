// The tail of an engine's log, fetched only while it is open.

import { Refusal, collectKey, get, poller, savedKey } from "./api.js";
import { setText } from "./dom.js";

const FIRST_LINES = 100;
const MOST_CHARACTERS = 200_000;

export function followLog(details, id) {
  const [pane, form, notice] = ["pre", "form", ".error"].map((s) => details.querySelector(s));
  let query = { lines: FIRST_LINES };

  const follow = poller(async () => {
    if (!details.open || !details.isConnected) return false;
    try {
      const path = `admin/replicas/${encodeURIComponent(id)}/log?${new URLSearchParams(query)}`;
      const { text, cursor } = await get(path, savedKey("admin") ?? savedKey());
      query = { cursor };
      form.hidden = true;
      setText(notice, "");
      append(pane, text);
    } catch (error) {
      form.hidden = error.status !== 401;
      setText(notice, error instanceof Refusal ? error.message : "The gateway is unreachable.");
    }
    return true;
  });
  details.addEventListener("toggle", follow);
  collectKey(form, "admin", follow);
}

/** Scrolls along, unless the reader has scrolled up. */
function append(pane, text) {
  if (!text) return;
  const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
  pane.append(text.slice(-MOST_CHARACTERS));
  while (pane.textContent.length > MOST_CHARACTERS) pane.firstChild.remove();
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}
