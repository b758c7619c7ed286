import { useEffect, useState } from "preact/hooks";
import { get, getAll, usePolling } from "./api.js";
import { Curves } from "./curves.js";
import { brief, hasEnded, moment, progress } from "./format.js";
import { TrialTable } from "./trial-table.js";
import { html, Loaded, Notes, OutcomeBar, Sentence, State, tone } from "./widgets.js";

// An ended trial never changes, so only those from the first unended one onward are read again.
async function load(id, previous) {
  const sweep = await get(`/sweeps/${id}`);
  const known = previous?.trials ?? [];
  const firstOpen = known.findIndex((trial) => !hasEnded(trial.state));
  const settled = firstOpen < 0 ? known : known.slice(0, firstOpen);
  const trials = [...settled, ...(await getAll(`/sweeps/${id}/trials`, settled.at(-1)?.number))];
  return { sweep, trials, final: sweep.ended_at !== null };
}

export function SweepView({ id }) {
  const polled = usePolling((previous) => load(id, previous), [id]);
  const [focus, setFocus] = useState(null); // the trial under the pointer, in the chart or the table
  const name = polled.data?.sweep.name;
  useEffect(() => {
    if (name) document.title = `${name} · sweepd`;
  }, [name]);

  return html`<${Loaded} polled=${polled}>
    ${({ sweep, trials }) => html`
      <div class="title">
        <h1>${sweep.name}</h1>
        <${State} state=${sweep.state} />
        <span class="faint">${progress(sweep)} · started ${moment(sweep.created_at)} · ${sweep.id}</span>
      </div>
      ${sweep.warnings.map((warning) => html`<p class="notice"><${Sentence} text=${warning} /></p>`)}
      <div class="overview">
        <div class="side">
          <${Best} sweep=${sweep} />
          <${Outcomes} sweep=${sweep} />
        </div>
        <${Curves} sweep=${sweep} trials=${trials} focus=${focus} onFocus=${setFocus} />
      </div>
      ${trials.length > 0 && html`<${TrialTable} sweep=${sweep} trials=${trials} focus=${focus} onFocus=${setFocus} />`}
    `}
  <//>`;
}

const Best = ({ sweep: { best, reason, spec } }) => html`
  <section class="card best" aria-label="Best trial">
    <h2>Best trial${best && html` <span class="faint">#${best.number}</span>`}</h2>
    ${best &&
    html`
      <p class="figure">${brief(best.value)} <span class="faint">${spec.metric.name}</span></p>
      <dl>
        ${Object.entries({ ...best.params, ...best.split }).map(
          ([name, value]) => html`<dt>${name}</dt><dd title=${JSON.stringify(value)}>${brief(value)}</dd>`,
        )}
      </dl>
      <${Notes} notes=${best.notes} />
    `}
    ${reason && html`<p><${Sentence} text=${reason} /></p>`}
  </section>
`;

const Outcomes = ({ sweep }) => html`
  <section class="card" aria-label="Outcomes">
    <h2>Outcomes</h2>
    <${OutcomeBar} sweep=${sweep} />
    <p class="counts">
      ${Object.entries(sweep.counts).map(([state, n]) => html`<span class="state ${tone(state)}">${n} ${state}</span>`)}
    </p>
  </section>
`;
