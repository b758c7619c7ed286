// Trials' curves against their progress. uPlot's second mode lets each line have x values of its own.
import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { brief, percent } from "./format.js";
import { html } from "./widgets.js";

const REACH = 24; // pixels within which the pointer picks a line
const LAYERS = ["quiet", "warning", "bad", "good", "active"];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const died = (line) => line.tone === "warning" || line.tone === "bad";
const layer = (line) => (line.best ? LAYERS.length : LAYERS.indexOf(line.tone));

// Set by the trials that lived, so that one that blew up leaves by the top instead of flattening the rest.
function valueRange(lines, log) {
  const living = lines.filter((line) => !died(line));
  const ys = (living.length ? living : lines).flatMap((line) => line.ys).map((y) => (log ? Math.log10(y) : y));
  const [low, high] = [ys.reduce((a, b) => Math.min(a, b)), ys.reduce((a, b) => Math.max(a, b))];
  const span = high - low > Math.abs(high) * 1e-9 ? high - low : Math.abs(high) || 1;
  const range = [low - span * 0.05, high + span * (lines.some(died) ? 0.25 : 0.05)];
  return log ? range.map((y) => 10 ** y) : range;
}

// A cross where a trial died; a dot for a curve of one point, which has no line.
function markEnds(plot, lines) {
  const { ctx, bbox } = plot;
  const size = 3.5 * uPlot.pxRatio;
  ctx.save();
  ctx.lineWidth = 1.5 * uPlot.pxRatio;
  for (const line of lines.filter((each) => died(each) || each.xs.length === 1)) {
    const x = plot.valToPos(line.xs.at(-1), "x", true);
    const y = Math.min(Math.max(plot.valToPos(line.ys.at(-1), "y", true), bbox.top), bbox.top + bbox.height);
    ctx.strokeStyle = colour(line.tone);
    ctx.beginPath();
    if (!died(line)) ctx.arc(x, y, size / 2, 0, 2 * Math.PI);
    for (const slope of died(line) ? [size, -size] : []) {
      ctx.moveTo(x - size, y - slope);
      ctx.lineTo(x + size, y + slope);
    }
    ctx.stroke();
  }
  ctx.restore();
}

function nearestTrial(plot, lines, left, top) {
  let [nearest, least] = [null, REACH];
  for (const { number, xs, ys } of lines) {
    xs.forEach((x, index) => {
      const distance = Math.hypot(plot.valToPos(x, "x") - left, plot.valToPos(ys[index], "y") - top);
      if (distance < least) [nearest, least] = [number, distance];
    });
  }
  return nearest;
}

function draw(element, unordered, log, focus) {
  const emphasis = (line) => (line.number === focus ? LAYERS.length + 1 : layer(line));
  const lines = unordered.toSorted((a, b) => emphasis(a) - emphasis(b));
  const axis = {
    stroke: colour("faint"),
    font: `12px ${getComputedStyle(element).fontFamily}`,
    grid: { stroke: colour("grid"), width: 1 },
    ticks: { show: false },
  };
  const series = lines.map((line) => ({
    facets: [{ scale: "x" }, { scale: "y" }],
    stroke: colour(line.number === focus ? "text" : line.tone),
    width: line.best || line.number === focus ? 2.25 : 1.1,
    alpha: line.best || line.number === focus ? 1 : line.tone === "good" ? 0.45 : 0.8,
  }));
  const options = {
    mode: 2,
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [10, 18, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: [0, Math.max(1, ...lines.map((line) => line.xs.at(-1)))] },
      y: { distr: log ? 3 : 1, range: valueRange(lines, log) },
    },
    axes: [
      { ...axis, size: 28, space: 80, values: (_, ticks) => ticks.map(percent) },
      { ...axis, size: 60, values: (_, ticks) => ticks.map((tick) => (tick === null ? "" : brief(tick))) },
    ],
    series: [{}, ...series],
    hooks: { draw: [(plot) => markEnds(plot, lines)] },
  };
  return new uPlot(options, [null, ...lines.map((line) => [line.xs, line.ys])], element);
}

export function Chart({ name, lines, log, focus, onFocus }) {
  const holder = useRef();
  const plot = useRef();
  useLayoutEffect(() => {
    const element = holder.current;
    const drawn = (plot.current = draw(element, lines, log, focus));
    const resizing = new ResizeObserver(() => drawn.setSize({ width: element.clientWidth, height: element.clientHeight }));
    resizing.observe(element);
    return () => {
      resizing.disconnect();
      drawn.destroy();
    };
  }, [lines, log, focus]);

  function point({ clientX, clientY }) {
    const { left, top } = plot.current.over.getBoundingClientRect();
    onFocus(nearestTrial(plot.current, lines, clientX - left, clientY - top));
  }

  const focused = lines.find((line) => line.number === focus);
  const points = lines.reduce((sum, line) => sum + line.xs.length, 0);
  return html`
    <div
      class="chart"
      ref=${holder}
      role="img"
      aria-label="${name}: ${lines.length} curves, ${points} points"
      onMouseMove=${point}
      onMouseLeave=${() => onFocus(null)}
    />
    <p class="caption faint">
      ${focused
        ? `Trial ${focused.number}, ${focused.state}: ${brief(focused.ys.at(-1))} at ${percent(focused.xs.at(-1))}`
        : "Share of a full training. The thick line is the best trial; a cross marks a death."}
    </p>
  `;
}
