// Small pieces that every view uses. Preact sets whatever is interpolated as text, never as markup.
import htm from "htm";
import { h } from "preact";

export const html = htm.bind(h);

// States share a colour by what they mean for the user; the word always stands beside it.
const TONES = {
  completed: "good",
  finished: "good",
  running: "active",
  queued: "active",
  paused: "quiet",
  pruned: "quiet",
  cancelled: "quiet",
  diverged: "warning",
  oom: "warning",
};
export const tone = (state) => TONES[state] ?? "bad";

export const State = ({ state }) => html`<span class="state ${tone(state)}">${state}</span>`;

// The server's sentences mark names with backticks.
export const Sentence = ({ text }) =>
  (text ?? "").split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

export const Notes = ({ notes }) =>
  notes.map((note) => html`<p class="note"><span class="tag">note</span> <${Sentence} text=${note.message} /></p>`);

export function OutcomeBar({ sweep }) {
  const counts = Object.entries(sweep.counts);
  const all = counts.reduce((sum, [, n]) => sum + n, 0);
  const { full_trainings: trainings, time } = sweep.spec.budget;
  const whole = trainings || time ? all / Math.max(sweep.budget_used, 0.01) : Math.max(sweep.max_trials, all);
  return html`
    <div class="bar" role="img" aria-label=${counts.map(([state, n]) => `${n} ${state}`).join(", ") || "no trials"}>
      ${counts.map(
        ([state, n]) =>
          html`<span class=${tone(state)} title="${n} ${state}" style=${{ width: `${(100 * n) / whole}%` }} />`,
      )}
    </div>
  `;
}

// Shows `children(data)` once there is data, and otherwise says what is happening.
export function Loaded({ polled: { data, error }, children }) {
  if (error?.status === 401) return html`<${SignIn} />`;
  if (error?.status < 500) return html`<p class="empty"><${Sentence} text=${error.message} /></p>`;
  return html`
    ${error &&
    html`<p class="notice" role="status">
      The server is not answering; trying again. If <code>sweepd run</code> has ended, <code>sweepd serve</code> prints
      a new link to these results.
    </p>`}
    ${data ? children(data) : !error && html`<p class="empty">Loading…</p>`}
  `;
}

function SignIn() {
  const refusals = { token: "That is not this server's token.", code: "That link has expired." };
  const refusal = refusals[new URLSearchParams(location.search).get("refused")];
  const sweep = location.hash.match(/^#\/sweeps\/(\w+)/)?.[1] ?? "";
  return html`
    <form class="card sign-in" action="./">
      <h1>Sign in</h1>
      ${refusal && html`<p class="notice" role="alert">${refusal}</p>`}
      <label for="token">Paste the server's token. Unless it was given one, it is in <code>~/.sweepd/token</code>.</label>
      <input id="token" name="token" type="password" autocomplete="off" required autofocus />
      <input name="sweep" type="hidden" value=${sweep} />
      <button>Sign in</button>
    </form>
  `;
}
