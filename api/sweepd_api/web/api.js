// Reading the REST API. Addresses are relative, so that the page works under any path prefix.
import { useEffect, useState } from "preact/hooks";

const POLL_MS = 1000;

export async function get(path, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value ?? []].flat().map((item) => [name, item]));
  const response = await fetch(`api/v1${path}?${new URLSearchParams(pairs)}`);
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const message = typeof detail === "string" ? detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export async function getAll(path, after = null) {
  const items = [];
  do {
    const page = await get(path, { after, limit: 1000 });
    items.push(...page.items);
    after = page.next;
  } while (after !== null);
  return items;
}

// Calls `load(previous)` again and again, until its result is `final`. An error keeps the last good data.
export function usePolling(load, dependencies) {
  const [state, setState] = useState({});
  useEffect(() => {
    let timer, data;
    let wanted = true;
    async function poll() {
      let error;
      try {
        if (!(document.hidden && data)) data = await load(data);
      } catch (caught) {
        error = caught;
      }
      if (!wanted) return;
      setState({ data, error });
      if (!data?.final && !(error?.status < 500)) timer = setTimeout(poll, POLL_MS);
    }
    poll();
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, dependencies);
  return state;
}
