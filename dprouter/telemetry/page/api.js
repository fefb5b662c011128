// Calls to the gateway. Keys last as long as the tab does.

const PATIENCE_MS = 5000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const savedKey = (kind = "key") => sessionStorage.getItem(`dprouter-${kind}`);

/** Save what is typed into `form`, then call `retry`. */
export function collectKey(form, kind, retry) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    sessionStorage.setItem(`dprouter-${kind}`, form.querySelector("input").value.trim());
    form.reset();
    retry();
  });
}

export async function call(path, { key = savedKey(), headers = {}, ...options }) {
  if (key) headers = { ...headers, Authorization: `Bearer ${key}` };
  const response = await fetch(path, { cache: "no-store", headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? body?.message ?? body?.detail;
  throw new Refusal(response.status, typeof message === "string" ? message : response.statusText);
}

export async function get(path, key) {
  return (await call(path, { key, signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** Run `step` each second until it returns false. The function returned starts that, once. */
export function poller(step) {
  let running = false;
  return async () => {
    if (running) return;
    running = true;
    try {
      while (await step()) await new Promise((resolve) => setTimeout(resolve, 1000));
    } finally {
      running = false;
    }
  };
}
