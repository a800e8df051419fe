/**
 * One pair of axes. Plot draws what depends on the data; a light layer above it draws what follows
 * the time cursor and the pointer, so that neither of those redraws the plot.
 */

import * as Plot from "@observablehq/plot";
import { type Signal, useSignal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useEffect, useId, useLayoutEffect, useMemo, useRef } from "preact/hooks";
import type { Layer } from "../data/layers";
import type { Run } from "../data/run";
import { runColor } from "../data/runs";
import { hover } from "../data/selection";
import { Icon } from "../shell/Icon";
import { RunName } from "../shell/Name";
import type { Range } from "../state";
import { theme } from "../theme";
import { MARGIN, type Size } from "./axes";
import { operate, pixelOf, type Spot } from "./keys";
import { Swatch } from "./Legend";
import { type Tip, tooltip } from "./Tooltip";
import { useSize } from "./useSize";

/** The plotting area in pixels, and the maps into and out of it. */
export interface Frame {
  left: number;
  right: number;
  top: number;
  bottom: number;
  x(value: number): number;
  y(value: number): number;
  invertX(pixel: number): number;
  invertY(pixel: number): number;
}

/** What lies under the pointer. */
export interface Hit {
  tip: Tip;
  layers?: Layer[];
  dot?: { x: number; y: number; color: string };
  activate?(): void;
}

export interface PanelSpec {
  /** Named above the plot. */
  run?: Run;
  caption?: string;
  /** In pixels, where it differs from the other panels'. */
  height?: number;
  /** Shown on the chart. */
  warning?: string;
  plot(size: Size): Plot.PlotOptions;
  overlay?(frame: Frame): ComponentChildren;
  probe?(frame: Frame, x: number, y: number): Hit | undefined;
  /** Called with the dragged ranges, or with none for a double click. */
  zoom?(x?: Range, y?: Range): void;
  zoomsY?: boolean;
  /** The rows of a grid, which the arrow keys then visit one by one. */
  rows?: number;
  /** The values of x that they visit, rising. */
  xs?(): ArrayLike<number>;
}

type Point = { x: number; y: number };
type Place = { clientX: number; clientY: number };
type Gesture = { from?: Point; to?: Point; hit?: Hit };

const LEAST_DRAG = 6;
const DOUBLE_CLICK_MS = 400;
const isDrag = ({ from, to }: Gesture) => !!from && !!to && Math.abs(to.x - from.x) > LEAST_DRAG;

interface Props {
  spec: PanelSpec;
  label: string;
  isZoomed?: boolean;
}

export function Panel({ height, ...props }: Props & { height: number }) {
  const { spec } = props;
  const [box, size] = useSize();
  return (
    <div class="panel">
      {(spec.run || spec.caption) && (
        <div class="panel-heading">
          {spec.run && <Swatch color={runColor(spec.run.name)} />}
          {spec.run && <RunName name={spec.run.name} />}
          {spec.caption && <span title={spec.caption}>{spec.caption}</span>}
        </div>
      )}
      <div ref={box} class="panel-area" style={{ minHeight: `${height}px` }}>
        {size.width > 100 && <Drawing {...props} size={size} />}
      </div>
      {spec.warning && (
        <p class="panel-warning">
          <Icon name="info" size={14} />
          <span>{spec.warning}</span>
        </p>
      )}
    </div>
  );
}

function draw(spec: PanelSpec, size: Size) {
  const svg = Plot.plot({
    ...size,
    marginTop: MARGIN.top,
    marginRight: MARGIN.right,
    marginBottom: MARGIN.bottom,
    style: { color: theme.value.muted, font: "11px Roboto, sans-serif", overflow: "visible" },
    ...spec.plot(size),
  });
  const [x, y] = [svg.scale("x"), svg.scale("y")] as Required<Plot.Scale>[];
  const [left, right] = x.range;
  const [top, bottom] = [Math.min(...y.range), Math.max(...y.range)];
  const frame: Frame = {
    left,
    right,
    top,
    bottom,
    x: x.apply,
    y: y.apply,
    invertX: x.invert,
    invertY: y.invert,
  };
  svg.setAttribute("aria-hidden", "true");
  return { svg, frame };
}

function Drawing({ spec, size, label, isZoomed }: Props & { size: Size }) {
  const { svg, frame } = useMemo(() => draw(spec, size), [spec, size]);
  const holder = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => holder.current?.replaceChildren(svg), [svg]);

  const gesture = useSignal<Gesture>({});
  const shownAt = useRef<Place | undefined>(undefined);
  const show = (next: Gesture, event?: Place) => {
    gesture.value = next;
    shownAt.current = event;
    hover(next.hit?.layers ?? []);
    tooltip.value = next.hit && event && { ...next.hit.tip, x: event.clientX, y: event.clientY };
  };
  const click = useRef<ReturnType<typeof setTimeout> | undefined>(undefined);
  useLayoutEffect(
    () => () => {
      clearTimeout(click.current);
      if (gesture.peek().hit) show({});
    },
    [],
  );
  // The chart has changed under a pointer at rest.
  useEffect(() => {
    const [before, place] = [gesture.peek(), shownAt.current];
    if (!before.hit || !place) return;
    const { x, y } = locate(place);
    show({ ...before, hit: spec.probe?.(frame, x, y) }, place);
  }, [frame]);

  const locate = (event: Place): Point => {
    const { left, top } = svg.getBoundingClientRect();
    return {
      x: Math.min(frame.right, Math.max(frame.left, event.clientX - left)),
      y: Math.min(frame.bottom, Math.max(frame.top, event.clientY - top)),
    };
  };
  const press = (event: PointerEvent) => {
    if (event.button) return;
    clearTimeout(click.current);
    isByPointer.current = true;
    (event.currentTarget as Element).setPointerCapture(event.pointerId);
    gesture.value = { ...gesture.value, from: locate(event) };
  };
  const move = (event: PointerEvent) => {
    const next = { from: spec.zoom && gesture.value.from, to: locate(event) };
    show(isDrag(next) ? next : { ...next, hit: spec.probe?.(frame, next.to.x, next.to.y) }, event);
  };
  const release = (event: PointerEvent) => {
    const [{ from }, to] = [gesture.value, locate(event)];
    if (!from) return;
    show({});
    if (!isDrag({ from, to })) {
      const activate = spec.probe?.(frame, to.x, to.y)?.activate;
      // This may be the first half of the double click that zooms out.
      if (activate && isZoomed) click.current = setTimeout(activate, DOUBLE_CLICK_MS);
      else activate?.();
      return;
    }
    const span = (a: number, b: number) =>
      [a, b].map((end) => Number(end.toPrecision(8))).sort((p, q) => p - q) as Range;
    const tall = Math.abs(to.y - from.y) > LEAST_DRAG;
    spec.zoom?.(
      span(frame.invertX(from.x), frame.invertX(to.x)),
      tall ? span(frame.invertY(from.y), frame.invertY(to.y)) : undefined,
    );
  };

  // After a click, the arrow keys go on moving the time cursor.
  const isByPointer = useRef(false);
  const spot = useRef<Spot>([0.5, 0.5]);
  const onKeyDown = (event: KeyboardEvent) => {
    if (isByPointer.current || !operate(event, spec, frame, spot.current)) return;
    event.preventDefault();
    const [x, y] = pixelOf(spec, frame, spot.current);
    const hit = event.key.startsWith("Arrow") ? spec.probe?.(frame, x, y) : undefined;
    const { left, top } = svg.getBoundingClientRect();
    show(
      { hit: hit && { dot: { x, y, color: theme.value.text }, ...hit } },
      { clientX: left + x, clientY: top + y },
    );
  };

  const clip = useId();
  return (
    <>
      <div ref={holder} class="plot" />
      <svg
        class="overlay"
        {...size}
        role="application"
        aria-roledescription="chart"
        aria-label={spec.run ? `${label}, ${spec.run.name}` : label}
        tabindex={0}
        onKeyDown={onKeyDown}
        onBlur={() => {
          isByPointer.current = false;
          show({});
        }}
        onPointerDown={press}
        onPointerMove={move}
        onPointerUp={release}
        onPointerLeave={() => show({})}
        onDblClick={() => {
          clearTimeout(click.current);
          spec.zoom?.();
        }}
      >
        <clipPath id={clip}>
          <rect
            x={frame.left - 6}
            y={frame.top - 6}
            width={frame.right - frame.left + 12}
            height={frame.bottom - frame.top + 12}
          />
        </clipPath>
        <g clip-path={`url(#${clip})`} font-size="11" font-family="Roboto, sans-serif">
          <Overlay spec={spec} frame={frame} />
          <Pointer gesture={gesture} frame={frame} box={spec.zoomsY} />
        </g>
      </svg>
    </>
  );
}

function Overlay({ spec, frame }: { spec: PanelSpec; frame: Frame }) {
  return <>{spec.overlay?.(frame)}</>;
}

function Pointer({
  gesture,
  frame,
  box,
}: {
  gesture: Signal<Gesture>;
  frame: Frame;
  box?: boolean;
}) {
  const { from, to, hit } = gesture.value;
  if (from && to && isDrag(gesture.value)) {
    const [y, height] = box
      ? [Math.min(from.y, to.y), Math.abs(to.y - from.y)]
      : [frame.top, frame.bottom - frame.top];
    return (
      <rect
        class="brush"
        x={Math.min(from.x, to.x)}
        width={Math.abs(to.x - from.x)}
        y={y}
        height={height}
      />
    );
  }
  if (!hit?.dot) return null;
  return (
    <circle
      cx={hit.dot.x}
      cy={hit.dot.y}
      r="4.5"
      fill={hit.dot.color}
      stroke={theme.value.surface}
      stroke-width="1.5"
    />
  );
}
