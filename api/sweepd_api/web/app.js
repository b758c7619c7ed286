import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { SweepList } from "./sweep-list.js";
import { SweepView } from "./sweep-view.js";
import { html } from "./widgets.js";

function App() {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    addEventListener("hashchange", () => setHash(location.hash));
    setHash(location.hash);
  }, []);
  const id = hash.match(/^#\/sweeps\/(\w+)/)?.[1];
  return html`
    <header>
      <a href="#/"><img src="static/icon.svg" alt="" width="20" height="20" />sweepd</a>
    </header>
    <main>${id ? html`<${SweepView} key=${id} id=${id} />` : html`<${SweepList} />`}</main>
  `;
}

render(html`<${App} />`, document.getElementById("app"));
