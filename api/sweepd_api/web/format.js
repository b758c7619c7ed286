// Numbers and times, worded as the command line words them.

export function brief(value) {
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return String(value);
  const rounded = Number(value.toPrecision(4));
  return Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

// A parameter, with what ran instead if the trial's batches were cut.
export function setting({ params, split }, name) {
  if (!(name in params)) return "–"; // its condition did not hold
  const ran = split?.[name] ?? params[name];
  return ran === params[name] ? brief(ran) : `${brief(params[name])} → ${ran}`;
}

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.max(Math.round(seconds), 1)} s`;
  return minutes < 90 ? `${minutes} min` : `${(minutes / 60).toFixed(1)} h`;
}

export const percent = (share) => `${Math.round(share * 100)}%`;

export const moment = (iso) => new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const hasEnded = (state) => !["queued", "running", "paused"].includes(state);

export function progress(sweep) {
  const ended = Object.entries(sweep.counts).reduce((sum, [state, count]) => sum + (hasEnded(state) ? count : 0), 0);
  const left = sweep.seconds_left === null ? "" : `, about ${duration(sweep.seconds_left)} left`;
  if (sweep.spec.budget.full_trainings || sweep.spec.budget.time) {
    return `${ended} ${ended === 1 ? "trial" : "trials"} ended, ${percent(sweep.budget_used)} of the budget${left}`;
  }
  return `${ended} of ${sweep.max_trials} ${sweep.max_trials === 1 ? "trial" : "trials"}${left}`;
}

// A log without its colour codes, and with only the last drawing of each progress bar.
export const asOnScreen = (log) =>
  log
    .replace(/\x1b\[[\d;?]*[a-zA-Z]/g, "")
    .split("\n")
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");
