/** The one time slider of all views. Its track is the loss curve. */

import { signal } from "@preact/signals";
import { useEffect } from "preact/hooks";
import { timeAxis, timeScale } from "../chart/axes";
import { Swatch } from "../chart/Legend";
import { timeZoomed, zoomTime } from "../chart/overTime";
import { useSize } from "../chart/useSize";
import type { Run } from "../data/run";
import { runColor, runs } from "../data/runs";
import {
  byEpoch,
  cursor,
  cursorIndex,
  cursorLabel,
  fullRange,
  hasEpochs,
  indexNow,
  isAtCursor,
  moveCursorBy,
  moveCursorNear,
  moveCursorTo,
  stops,
  timesOf,
  visibleRange,
} from "../data/time";
import { lossLabel, lossNow } from "../data/trace";
import { formatCount, formatNumber } from "../format";
import type { Range } from "../state";
import { Icon } from "./Icon";
import { BASE, Marks, TOP, Track } from "./Track";

const PLAY_SECONDS = 8;
const [FASTEST_MS, SLOWEST_MS] = [50, 300];
const MOST_READOUTS = 3;
const [INSET, HEIGHT] = [8, 64];

const playing = signal(false);

function togglePlay() {
  if (!playing.value && cursorIndex.value === stops.value.length - 1) moveCursorTo(0);
  playing.value = !playing.value;
}

function usePlayback() {
  useEffect(() => {
    if (!playing.value) return;
    const pace = (1000 * PLAY_SECONDS) / stops.value.length;
    const stride = Math.max(1, Math.round(FASTEST_MS / pace));
    const advance = () => {
      moveCursorTo(cursorIndex.value + stride);
      if (cursorIndex.value === stops.value.length - 1) playing.value = false;
    };
    const timer = setInterval(advance, Math.min(SLOWEST_MS, Math.max(FASTEST_MS, pace)));
    return () => clearInterval(timer);
  }, [playing.value]);
}

/** Halves the visible time around the cursor. */
function zoomIn() {
  zoomTime(visibleRange.value.map((end) => (end + cursor.value) / 2) as Range);
}

/** Left and right move time from anywhere, unless a control has a use for them. */
function onKey(event: KeyboardEvent) {
  const target = event.target as HTMLElement;
  const busy = target.matches("select, input:not([type=checkbox])");
  if (busy || event.defaultPrevented || event.altKey || event.ctrlKey || event.metaKey) return;
  const onSlider = target.role === "slider";
  const far = {
    ArrowDown: -1,
    ArrowUp: 1,
    PageDown: -10,
    PageUp: 10,
    Home: -Infinity,
    End: Infinity,
  };
  const move = { ArrowLeft: -1, ArrowRight: 1, ...(onSlider && far) }[event.key];
  if (move) {
    playing.value = false;
    moveCursorBy(move * (event.shiftKey ? 10 : 1));
  } else if (onSlider && event.key === " ") togglePlay();
  else if (onSlider && event.key === "+") zoomIn();
  else if (onSlider && event.key === "-") zoomTime();
  else return;
  event.preventDefault();
}

export function TimeBar() {
  usePlayback();
  useEffect(() => {
    document.addEventListener("keydown", onKey);
    return () => document.removeEventListener("keydown", onKey);
  }, []);
  return (
    <div class="time-bar">
      <button
        type="button"
        class="play"
        aria-label={playing.value ? "Pause" : "Play"}
        disabled={stops.value.length < 2}
        onClick={togglePlay}
      >
        <Icon name={playing.value ? "pause" : "play"} size={22} />
      </button>
      <Moment />
      <Slider />
      {runs.value.some(lossLabel) && <Losses />}
    </div>
  );
}

function Moment() {
  const other = (each: Run) =>
    (byEpoch.value ? each.steps : each.epochs)[
      isAtCursor(each, indexNow(each)) ? indexNow(each) : -1
    ];
  // The other unit is given only where the runs that last this long agree on it.
  const values = new Set(
    runs.value.filter((run) => timesOf(run).some((time) => time >= cursor.value)).map(other),
  );
  const [value] = values;
  const text = byEpoch.value ? `Step ${formatCount(value)}` : `Epoch ${formatNumber(value)}`;
  return (
    <div class="moment">
      <b>{cursorLabel.value}</b>
      <span>{values.size === 1 && Number.isFinite(value) && hasEpochs.value && text}</span>
    </div>
  );
}

function Loss({ run }: { run: Run }) {
  const loss = lossNow(run);
  return loss === Infinity ? <em>NaN/Inf</em> : formatNumber(loss);
}

function Losses() {
  const named = runs.value.filter(lossLabel);
  return (
    <div class="losses">
      <span>
        {lossLabel(named[0])}
        {named.length > MOST_READOUTS && `, ${MOST_READOUTS} of ${named.length}`}
      </span>
      {named.slice(0, MOST_READOUTS).map((run) => (
        <b key={run.name} title={run.name}>
          <Swatch color={runColor(run.name)} />
          <Loss run={run} />
        </b>
      ))}
    </div>
  );
}

function Slider() {
  const [ref, { width }] = useSize();
  const axis = timeAxis(fullRange.value);
  const x = timeScale(axis, [INSET, width - INSET]);
  const [from, to] = visibleRange.value.map(x);
  return (
    <div ref={ref} class="slider">
      {width > 0 && (
        <>
          <svg width={width} height={HEIGHT} aria-hidden="true">
            {timeZoomed.value && (
              <rect class="brush" x={from} width={to - from} y={TOP} height={BASE - TOP} />
            )}
            <Track x={x} />
            <path class="track" d={`M${INSET} ${BASE}H${width - INSET}`} />
            {axis.ticks(width / 100).map((tick) => (
              <text key={tick} x={x(tick)} y={HEIGHT - 1}>
                {axis.format(tick)}
              </text>
            ))}
          </svg>
          <Thumb x={x} width={width} />
          <Marks x={x} />
        </>
      )}
    </div>
  );
}

function Thumb({ x, width }: { x: ReturnType<typeof timeScale>; width: number }) {
  const seek = (event: PointerEvent) => {
    const target = event.currentTarget as HTMLElement;
    if (event.type === "pointerdown") target.setPointerCapture(event.pointerId);
    if (!target.hasPointerCapture(event.pointerId)) return;
    playing.value = false;
    moveCursorNear(x.invert(event.clientX - target.getBoundingClientRect().left));
  };
  const at = x(cursor.value);
  return (
    <div
      role="slider"
      tabIndex={0}
      aria-label="Time"
      aria-valuemin={stops.value[0]}
      aria-valuemax={stops.value.at(-1)}
      aria-valuenow={cursor.value}
      aria-valuetext={cursorLabel.value}
      onPointerDown={seek}
      onPointerMove={seek}
    >
      <svg width={width} height={HEIGHT} aria-hidden="true">
        <path class="travelled" d={`M${INSET} ${BASE}H${at}`} />
        <path class="needle" d={`M${at} ${TOP}V${BASE}`} />
        <circle class="halo" cx={at} cy={BASE} r="12" />
        <circle class="thumb" cx={at} cy={BASE} r="6" />
      </svg>
    </div>
  );
}
