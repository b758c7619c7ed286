import { useEffect, useState } from "preact/hooks";
import { getAll, usePolling } from "./api.js";
import { asOnScreen, brief, hasEnded, percent, setting } from "./format.js";
import { html, Notes, Sentence, State } from "./widgets.js";

const ROWS = 100;

// The best trial and those under way are on top; the rest stay in the order that they were run.
function ordered(trials, best) {
  const group = (trial) => (trial.number === best?.number ? 0 : hasEnded(trial.state) ? 2 : 1);
  return trials.toSorted((a, b) => group(a) - group(b));
}

function useWidth() {
  const [width, setWidth] = useState(innerWidth);
  useEffect(() => {
    const measure = () => setWidth(innerWidth);
    addEventListener("resize", measure);
    return () => removeEventListener("resize", measure);
  }, []);
  return Math.min(width, 1440);
}

export function TrialTable({ sweep, trials, focus, onFocus }) {
  const [rows, setRows] = useState(ROWS);
  const [opened, setOpened] = useState(null);
  const { metric, parameters } = sweep.spec;
  const swept = Object.keys(parameters).filter((name) => !("value" in parameters[name]));

  const columns = swept.length + 6;
  const reasonFits = useWidth() > 760 + 110 * swept.length; // else it goes below its row, where it stays in view
  const below = (content) => html`<tr class="below"><td colspan=${columns}><div>${content}</div></td></tr>`;

  const row = (trial) => html`
    <tbody key=${trial.number} onMouseEnter=${() => onFocus(trial.number)} onMouseLeave=${() => onFocus(null)}>
      <tr class=${trial.number === focus ? "focused" : ""}>
        <th scope="row">${trial.number}${trial.number === sweep.best?.number && html` <span class="tag">best</span>`}</th>
        <td><${State} state=${trial.state} /></td>
        <td>
          <button
            class="link"
            aria-label="Log of trial ${trial.number}"
            aria-expanded=${opened === trial.number}
            onClick=${() => setOpened(opened === trial.number ? null : trial.number)}
          >log</button>
        </td>
        <td class="number">${trial.progress !== null && percent(trial.progress)}</td>
        <td class="number ${trial.state === "completed" ? "" : "faint"}">${trial.value !== null && brief(trial.value)}</td>
        ${swept.map((name) => html`<td class="number">${setting(trial, name)}</td>`)}
        ${reasonFits && html`<td class="reason"><${Sentence} text=${trial.reason} /></td>`}
      </tr>
      ${!reasonFits && trial.reason && below(html`<span class="faint"><${Sentence} text=${trial.reason} /></span>`)}
      ${trial.notes.length > 0 && below(html`<${Notes} notes=${trial.notes} />`)}
      ${opened === trial.number && below(html`<${Log} id=${sweep.id} trial=${trial} />`)}
    </tbody>
  `;

  return html`
    <div class="card scrolls">
      <table aria-label="Trials">
        <thead>
          <tr>
            <th>Trial</th><th>State</th><td></td><th class="number">Done</th>
            ${[metric.name, ...swept].map((name) => html`<th class="number">${name}</th>`)}
            ${reasonFits && html`<th>Reason</th>`}
          </tr>
        </thead>
        ${ordered(trials, sweep.best).slice(0, rows).map(row)}
      </table>
    </div>
    <nav class="pages">
      ${trials.length > rows && html`<button onClick=${() => setRows(rows + ROWS)}>Show more</button>`}
    </nav>
  `;
}

function Log({ id, trial }) {
  const final = hasEnded(trial.state);
  const path = `/sweeps/${id}/trials/${trial.number}/log`;
  const load = async () => ({ text: asOnScreen((await getAll(path)).join("")), final });
  const { data, error } = usePolling(load, [final]);
  return html`<pre class="log" tabindex="0">${data ? data.text || "It printed nothing." : (error?.message ?? "Loading…")}</pre>`;
}
