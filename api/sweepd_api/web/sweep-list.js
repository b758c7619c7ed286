import { useEffect, useState } from "preact/hooks";
import { get, usePolling } from "./api.js";
import { brief, moment, progress } from "./format.js";
import { html, Loaded, OutcomeBar, State } from "./widgets.js";

export function SweepList() {
  const [cursors, setCursors] = useState([]); // of the pages that lead to this one
  const polled = usePolling(() => get("/sweeps", { after: cursors.at(-1), limit: 25 }), [cursors]);
  useEffect(() => {
    document.title = "sweepd";
  }, []);

  return html`<${Loaded} polled=${polled}>
    ${({ items, next }) => html`
      <h1>Sweeps</h1>
      ${items.length
        ? html`<${Table} sweeps=${items} />`
        : html`<p class="card empty">No sweeps yet. Send one with <code>sweepd submit sweep.yaml</code>.</p>`}
      <nav class="pages">
        ${cursors.length > 0 && html`<button onClick=${() => setCursors(cursors.slice(0, -1))}>Newer</button>`}
        ${next !== null && html`<button onClick=${() => setCursors([...cursors, next])}>Older</button>`}
      </nav>
    `}
  <//>`;
}

const Table = ({ sweeps }) => html`
  <div class="card scrolls">
    <table class="sweeps" aria-label="Sweeps">
      <thead>
        <tr><th>Sweep</th><th>State</th><th>Outcomes</th><th>Progress</th><th>Best</th><th>Started</th></tr>
      </thead>
      <tbody>
        ${sweeps.map(
          (sweep) => html`
            <tr key=${sweep.id}>
              <td><a href="#/sweeps/${sweep.id}">${sweep.name}</a> <span class="faint">${sweep.id}</span></td>
              <td><${State} state=${sweep.state} /></td>
              <td><${OutcomeBar} sweep=${sweep} /></td>
              <td>${progress(sweep)}</td>
              <td>${sweep.best && html`${brief(sweep.best.value)} <span class="faint">${sweep.spec.metric.name}</span>`}</td>
              <td class="faint">${moment(sweep.created_at)}</td>
            </tr>
          `,
        )}
      </tbody>
    </table>
  </div>
`;
