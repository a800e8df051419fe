/** A layer's weights, gradients and activations: percentiles over time, or one histogram. */

import * as Plot from "@observablehq/plot";
import { range, sum } from "d3-array";
import { format } from "d3-format";
import { cartesian, exactAxis, extent, timeAxis, valueAxis } from "../chart/axes";
import { Card, Cards, type Chart, placeholder } from "../chart/Card";
import { headingOf, TimeCursor, timeZoomed, zoomTime } from "../chart/overTime";
import type { Distribution } from "../data/api";
import { curvesOf, type Layer, layerColor } from "../data/layers";
import { type Run, sizeOf } from "../data/run";
import { runs } from "../data/runs";
import { describeMoment, indexNear, indexNow, moveCursorToStep, timesOf } from "../data/time";
import { capitalized, formatCount, formatNumber } from "../format";
import { bound, Choice } from "../shell/controls";
import { state } from "../state";
import { theme } from "../theme";

/** The route's nine percentiles, from the least to the greatest. */
const LEVELS = ["min", "7%", "16%", "31%", "median", "69%", "84%", "93%", "max"];
const MEDIAN = 4;

const NONFINITE = {
  weight: "weight_nonfinite",
  gradient: "grad_nonfinite",
  activation: "activation_nonfinite",
};
const KINDS = Object.keys(NONFINITE);

interface Source extends Distribution {
  run: Run;
  /** Of each step, on the time axis. */
  times: number[];
}

export function Distributions({ layer }: { layer: Layer }) {
  const requests = [...layer.names].map(([run, name]) => ({
    run,
    resource: run.distributions(name),
  }));
  const waiting = placeholder(requests.map(({ resource }) => resource));
  const sources: Source[] = requests.flatMap(({ run, resource }) =>
    (resource.data.value?.distributions ?? []).map((each) => ({
      ...each,
      run,
      times: each.steps.map((step) => timesOf(run)[run.steps.indexOf(step)]),
    })),
  );
  sources.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind));
  const titleOf = ({ kind, tensor }: Source) =>
    `${capitalized(kind)}s${tensor === "output" ? "" : `: ${tensor}`}`;
  const bands = state.distribution.value === "bands";
  return (
    <>
      <div class="section">
        <h2>Distributions</h2>
        <Choice
          bare
          label="Distributions as"
          options={[
            ["bands", "Over time"],
            ["histogram", "At the cursor"],
          ]}
          {...bound(state.distribution)}
        />
      </div>
      {waiting ? (
        <div class="blank" style={{ minHeight: "280px" }}>
          {waiting}
        </div>
      ) : (
        <Cards panels={runs.value.length} width={runs.value.length === 2 ? 236 : 300}>
          {[...new Set(sources.map(titleOf))].map((title) => (
            <Card
              key={title}
              title={title}
              hint={
                bands
                  ? "Bands of percentiles around the median."
                  : "The histogram at the time cursor."
              }
              needs={[]}
              height={190}
              chart={() =>
                (bands ? overTime : atCursor)(
                  sources.filter((source) => titleOf(source) === title),
                  layer,
                )
              }
            />
          ))}
        </Cards>
      )}
      {!waiting && !sources.length && (
        <p class="footnote">No histograms were recorded for this layer.</p>
      )}
    </>
  );
}

function overTime(sources: Source[], layer: Layer): Chart {
  const color = layerColor(layer);
  const { bandOpacity, text } = theme.value;
  const [x, y] = [
    timeAxis(),
    valueAxis(capitalized(sources[0].kind), extent(sources.flatMap(({ values }) => values))),
  ];
  return {
    panels: sources.map(({ run, steps, times, values }) => {
      const indices = range(steps.length).filter((i) => Number.isFinite(times[i]));
      const level = (k: number) => (i: number) => values[i][k];
      const at = { x: (i: number) => times[i], clip: true };
      return {
        run: headingOf([run]),
        plot: (size) =>
          cartesian(size, x, y, [
            range(MEDIAN).map((k) =>
              Plot.areaY(indices, {
                ...at,
                y1: level(k),
                y2: level(2 * MEDIAN - k),
                fill: color,
                fillOpacity: bandOpacity,
              }),
            ),
            Plot.line(indices, {
              ...at,
              y: level(MEDIAN),
              stroke: text,
              strokeWidth: 1.25,
              marker: indices.length === 1,
            }),
          ]),
        overlay: (frame) => <TimeCursor frame={frame} runs={[run]} />,
        probe: (frame, px) => {
          const index = indexNear(run, frame.x, px);
          const i = steps.indexOf(run.steps[index]);
          if (i < 0) return undefined;
          return {
            dot: { x: frame.x(times[i]), y: frame.y(values[i][MEDIAN]), color },
            activate: () => moveCursorToStep(run, steps[i]),
            tip: {
              title: describeMoment(run, index),
              rows: LEVELS.map((label, k) => ({
                label,
                value: formatNumber(values[i][k]),
                strong: k === MEDIAN,
              })).reverse(),
              footer: "Interpolated from the histogram",
            },
          };
        },
        xs: () => times,
        zoom: zoomTime,
      };
    }),
    legend: [
      { label: "Median", color: text, dash: "" },
      ...[2, 0].map((k) => ({
        label: k ? "16–84%" : "Min–max",
        color,
        area: 1 - (1 - bandOpacity) ** (k + 1),
      })),
    ],
    zoomed: timeZoomed.value,
    table: () => [
      ["run", "step", "epoch", ...LEVELS],
      ...sources.flatMap(({ run, steps, values }) =>
        steps.map((step, i) => [run.name, step, run.epochs[run.steps.indexOf(step)], ...values[i]]),
      ),
    ],
  };
}

/** The last histogram up to the cursor, unless the values have since ceased to be finite. */
function histogramNow({ run, steps, kind, tensor }: Source, layer: Layer) {
  const now = indexNow(run);
  const index = steps.findLastIndex((step) => step <= run.steps[now]);
  if (index >= 0 && steps[index] === run.steps[now]) return { index, remark: "" };
  const counts = curvesOf(run, layer, NONFINITE[kind]).find((each) => each.tensor.name === tensor);
  const bad = counts?.values[now] ?? 0;
  if (counts && bad > 0) {
    const examples = kind === "activation" ? run.curves("probe_size")[0]?.values[now] : 1;
    const isAll = !counts.tensor.shape.includes(-1) && bad >= examples * sizeOf(counts.tensor);
    return { index: -1, remark: `${isAll ? "All" : formatCount(bad)} values are NaN or infinite` };
  }
  return {
    index,
    remark: index < 0 ? "No histogram yet" : `From step ${formatCount(steps[index])}`,
  };
}

function atCursor(sources: Source[], layer: Layer): Chart {
  const color = layerColor(layer);
  const now = (source: Source) => histogramNow(source, layer).index;
  const barsOf = (buckets: Source["buckets"][number] = []) => {
    const total = sum(buckets, ([, , count]) => count);
    return buckets.map(([left, right, count]) => ({ left, right, count, share: count / total }));
  };
  // The axes cover all times, so that they stand still while time moves.
  const x = valueAxis(
    capitalized(sources[0].kind),
    extent(sources.flatMap(({ values }) => values)),
  );
  // A bias that starts as all zeros would set the height for every later time.
  const shares = sources.flatMap(({ buckets }) =>
    buckets.map((each) => barsOf(each).map(({ share }) => share)),
  );
  const [, tallest] = extent(shares, (share) => share < 1);
  const y = {
    ...exactAxis("Share of values", [0, tallest > 0 ? 1.05 * tallest : 1]),
    format: format("~p"),
  };
  return {
    panels: sources.map((source) => ({
      run: headingOf([source.run]),
      plot: (size) => cartesian(size, x, y, []),
      overlay: (frame) => [
        ...barsOf(source.buckets[now(source)]).map(({ left, right, share }, i) => (
          <rect
            key={i}
            class="bar"
            x={frame.x(left)}
            width={Math.max(1, frame.x(right) - frame.x(left) - 0.5)}
            y={frame.y(share)}
            height={frame.y(0) - frame.y(share)}
            fill={color}
          />
        )),
        <text
          key="remark"
          x={(frame.left + frame.right) / 2}
          y={frame.top + 16}
          text-anchor="middle"
          font-size="13"
          fill={theme.value.text}
        >
          {histogramNow(source, layer).remark}
        </text>,
      ],
      probe: (frame, px) => {
        const bar = barsOf(source.buckets[now(source)]).find(
          ({ left, right }) => frame.x(left) - 1 <= px && px <= frame.x(right) + 1,
        );
        return (
          bar && {
            tip: {
              title: `${formatNumber(bar.left)} to ${formatNumber(bar.right)}`,
              rows: [
                {
                  label: `${formatCount(bar.count)} values`,
                  value: format(".3~p")(bar.share),
                  strong: true,
                },
              ],
              footer: `Step ${formatCount(source.steps[now(source)])}`,
            },
          }
        );
      },
    })),
    atCursor: true,
    legend: [{ label: sources[0].tensor, color, area: 1 }],
    table: () => [
      ["run", "step", "left", "right", "count"],
      ...sources.flatMap((source) =>
        (source.buckets[now(source)] ?? []).map((bucket) => [
          source.run.name,
          source.steps[now(source)],
          ...bucket,
        ]),
      ),
    ],
  };
}
