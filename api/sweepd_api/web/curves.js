// Which curves are shown, and keeping them up to date. chart.js draws them.
import { useRef, useState } from "preact/hooks";
import { get, usePolling } from "./api.js";
import { Chart } from "./chart.js";
import { hasEnded } from "./format.js";
import { html, tone } from "./widgets.js";

const MOST_CURVES = 100;

// The best trial and the newest; more lines than that would only hide one another.
function chosenTrials(sweep, trials) {
  const newest = trials.slice(1 - MOST_CURVES);
  return sweep.best && sweep.best.number < newest[0].number ? [sweep.best, ...newest] : newest;
}

async function load(sweep, trials, name, previous) {
  const chosen = chosenTrials(sweep, trials);
  const curves = new Map(previous?.curves);
  const stale = chosen.filter((trial) => !curves.get(trial.number)?.ended).map((trial) => trial.number);
  const fresh = stale.length ? await get(`/sweeps/${sweep.id}/curves`, { name, trial: stale }) : [];
  for (const curve of fresh) curves.set(curve.trial, { ...curve, ended: hasEnded(trials[curve.trial].state) });
  const lines = chosen.map((trial) => toLine(trial, curves.get(trial.number), trial.number === sweep.best?.number));
  return { curves, lines: lines.filter((line) => line.xs.length), final: sweep.ended_at !== null };
}

function toLine({ number, state }, { progress, values }, best) {
  const finite = (_, index) => typeof values[index] === "number"; // NaN and the infinities arrive as text
  return { number, state, best, tone: tone(state), xs: progress.filter(finite), ys: values.filter(finite) };
}

export function Curves({ sweep, trials, focus, onFocus }) {
  const names = [...new Set(trials.flatMap((trial) => Object.keys(trial.metrics)))].sort();
  const [picked, setPicked] = useState(null);
  const [wantsLog, setWantsLog] = useState(null);
  const name = picked ?? (names.includes("loss") ? "loss" : sweep.spec.metric.name);
  const latest = useRef();
  latest.current = [sweep, trials];
  const { data } = usePolling((previous) => load(...latest.current, name, previous), [name]);

  const lines = data?.lines ?? [];
  const positive = lines.every((line) => line.ys.every((y) => y > 0));
  const log = positive && (wantsLog ?? /loss|norm|^lr$/.test(name));
  return html`
    <section class="card curves" aria-label="Curves">
      <div class="controls">
        <h2>Curves</h2>
        ${trials.length >= MOST_CURVES && html`<span class="faint">the best trial and the newest</span>`}
        <label>
          <input type="checkbox" checked=${log} disabled=${!positive} onChange=${() => setWantsLog(!log)} /> log scale
        </label>
        <select aria-label="Metric" value=${name} onChange=${(event) => setPicked(event.target.value)}>
          ${[...new Set([...names, name])].map((option) => html`<option value=${option}>${option}</option>`)}
        </select>
      </div>
      ${lines.length
        ? html`<${Chart} name=${name} lines=${lines} log=${log} focus=${focus} onFocus=${onFocus} />`
        : html`<p class="empty">${data ? html`No finite <code>${name}</code> has been reported.` : "Loading…"}</p>`}
    </section>
  `;
}
