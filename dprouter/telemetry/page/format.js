export const number = (value) => Math.round(value).toLocaleString("en");
export const percent = (ratio) => `${Math.round(ratio * 100)}%`;
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Join the facts that are known. */
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

/** The mean of the last few seconds, as one second alone jumps about. */
export function rate(replica) {
  const recent = replica.tokens_per_second.slice(-3);
  return sum(recent) / (recent.length || 1);
}
