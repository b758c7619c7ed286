// Trials' curves against their progress. uPlot's second mode lets each line have x values of its own.
import { useLayoutEffect, useRef } from "preact/hooks";
import uPlot from "uplot";
import { brief, percent } from "./format.js";
import { html } from "./widgets.js";

const REACH = 24; // pixels within which the pointer picks a line
const OUTLIER = 20; // times the usual height of a curve
const LIMIT = 1e300; // so that the height of an axis is still a finite number
const LAYERS = ["quiet", "warning", "bad", "good", "active"];

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const died = (line) => line.tone === "warning" || line.tone === "bad";
const layer = (line) => (line.best ? LAYERS.length : LAYERS.indexOf(line.tone));

// A curve that blew up, even for a moment, leaves by the top instead of flattening the rest.
function valueRange(lines, log) {
  const living = lines.some((line) => !died(line)) ? lines.filter((line) => !died(line)) : lines;
  const most = (pick, ys) => ys.reduce((a, b) => pick(a, b));
  const floor = most(Math.min, living.flatMap((line) => line.ys));
  const peak = ({ state, ys }) => (state === "pruned" ? Math.max(ys[0], ys.at(-1)) : most(Math.max, ys));
  const peaks = living.map(peak).sort((a, b) => a - b);
  const usual = peaks[(peaks.length - 1) >> 1];
  const reach = OUTLIER * Math.max(usual - floor, Math.abs(usual));
  const inView = living.filter((line) => line.best || !reach || peak(line) - floor <= reach);
  const [low, high] = [floor, most(Math.max, inView.map(peak))].map(log ? Math.log10 : Number);
  const span = high - low > Math.abs(high) * 1e-9 ? high - low : Math.abs(high) || 1;
  const range = [low - span * 0.05, high + span * (lines.some(died) ? 0.2 : 0.05)];
  return range.map((y) => Math.min(Math.max(log ? 10 ** y : y, log ? 1 / LIMIT : -LIMIT), LIMIT));
}

// uPlot's own log axis rules nine lines in every decade.
function logTicks(_plot, _axis, low, high) {
  const decades = Math.log10(high) - Math.log10(low);
  if (decades < 0.7) {
    const step = [5, 2, 1, 0.5, 0.2].map((n) => n * 10 ** Math.floor(Math.log10(high - low))).find((n) => n * 3 < high - low);
    return Array.from({ length: 10 }, (_, n) => (Math.ceil(low / step) + n) * step).filter((tick) => tick <= high);
  }
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += Math.ceil(decades / 6)) {
    ticks.push(...(decades < 3 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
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
      {
        ...axis,
        ...(log && { splits: logTicks, filter: (_, ticks) => ticks }),
        size: 64,
        values: (_, ticks) => ticks.map((tick) => (Math.abs(tick) >= 1e6 ? tick.toExponential(1) : brief(tick))),
      },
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
      aria-label="${name}: ${lines.length} curves, ${points} points, shown up to ${brief(valueRange(lines, log)[1])}"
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
