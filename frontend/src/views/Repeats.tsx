/** A model's repeated blocks side by side, with a row for each part that they all have. */

import { group, ticks } from "d3-array";
import type { Axis } from "../chart/axes";
import { Card, type Chart } from "../chart/Card";
import { colorScale } from "../chart/colors";
import { tablesOf } from "../chart/lines";
import { headingOf } from "../chart/overTime";
import { stripHeight, stripPlot } from "../chart/strips";
import { shownCurve, shownName, shownRuns } from "../data/baseline";
import { describe, formatValue } from "../data/catalog";
import { families, type Place, patternOf } from "../data/repeats";
import { filtered, followPart, openLayer } from "../data/selection";
import { describeMoment, indexFor, whyAbsentNow } from "../data/time";
import { bound, Select } from "../shell/controls";
import { state } from "../state";
import { theme } from "../theme";
import { severityOf } from "./Findings";
import { heatStatistic } from "./HeatMap";

const LEAST_LAYERS = 12;
const SHADES = 63;
const NONE = new Float64Array();

export function Repeats() {
  const all = families.value.filter((own) => own.length >= LEAST_LAYERS);
  const places = all.find(([{ family }]) => family === state.family.value) ?? all[0];
  if (!places) return null;
  const name = heatStatistic.value;
  const patterns = [...new Set(places.map(patternOf))];
  return (
    <Card
      title="Repeated blocks"
      hint={`${describe(shownName(name)).label} at the time cursor, with a column for each block. Follow a part to see only its layers, in every view.`}
      controls={
        <>
          {all.length > 1 && (
            <Select label="Blocks" {...bound(state.family)} value={places[0].family}>
              {all.map(([{ family }]) => (
                <option key={family} value={family}>
                  {family}*
                </option>
              ))}
            </Select>
          )}
          <Select
            label="Follow a part"
            onChange={followPart}
            value={patterns.includes(state.filter.value) ? state.filter.value : ""}
          >
            <option value="">
              {patterns.includes(state.filter.value) ? "All parts" : "Follow a part…"}
            </option>
            {patterns.map((pattern) => (
              <option key={pattern} value={pattern}>
                {pattern}
              </option>
            ))}
          </Select>
        </>
      }
      needs={tablesOf(name)}
      file={() => [shownName(name)]}
      chart={() => grid(places, name)}
    >
      <Absence name={name} />
    </Card>
  );
}

/** It follows the cursor on its own, so that the grid need not be built again. */
function Absence({ name }: { name: string }) {
  const reason = shownRuns.value.map((run) => whyAbsentNow(run, name)).find(Boolean);
  return reason ? <p class="note">{reason}</p> : null;
}

function grid(places: Place[], name: string): Chart | string {
  const passes = new Set(filtered.value);
  const passing = places.filter(({ layer }) => passes.has(layer));
  if (!passing.length) return "No layer of these blocks passes the filter.";
  const all = shownRuns.value.flatMap((run) =>
    passing.map((place) => ({
      ...place,
      run,
      values: shownCurve(run, place.layer, name)?.values ?? NONE,
    })),
  );
  const parts = [...new Set(all.filter(({ values }) => values.length).map(({ part }) => part))];
  const cells = all.filter(({ run, layer, part }) => layer.names.has(run) && parts.includes(part));
  if (!cells.length) return "No layer of these blocks has this statistic.";
  const blocks = [...new Set(cells.map(({ index }) => index))].sort((a, b) => a - b);
  // A part's blocks differ far less than parts or times do, so their scale is that of the moment.
  const isNarrowed = passing.length < places.length;
  const colors = colorScale(
    shownName(name),
    cells.map(({ run, values }) =>
      isNarrowed ? Float64Array.of(values[indexFor(run, name)]) : values,
    ),
    isNarrowed,
  );
  const fillOf = (value = NaN) =>
    Number.isNaN(value)
      ? theme.value.grid
      : (value === 0 && colors.zero) ||
        colors.ramp(Math.round(SHADES * colors.share(value)) / SHADES);
  const x: Axis = {
    label: `Block (${places[0].family}*)`,
    scale: { type: "linear", domain: [-0.5, blocks.length - 0.5] },
    ticks: (count) => ticks(0, blocks.length - 1, 2.5 * count).filter(Number.isInteger),
    format: (column) => String(blocks[column]),
  };
  return {
    height: stripHeight(parts.length, true),
    atCursor: true,
    panels: shownRuns.value.map((run) => {
      const own = cells
        .filter((cell) => cell.run === run)
        .map((cell) => ({
          ...cell,
          column: blocks.indexOf(cell.index),
          row: parts.indexOf(cell.part),
        }));
      const labels = parts.map((part) => ({
        name: part.slice(1),
        severity: severityOf(
          own.filter((cell) => cell.part === part).map(({ layer }) => layer),
          run,
        ),
      }));
      return {
        run: headingOf([run]),
        plot: (size) => stripPlot(size, labels, () => ({ x, image: null })),
        // One path for each shade is quicker to move with the cursor than a rectangle for each cell.
        overlay: (frame) => {
          const now = indexFor(run, name);
          const [width, height] = [
            Math.max(1, frame.x(1) - frame.x(0) - 1.5),
            frame.y(1) - frame.y(0) - 1.5,
          ];
          const box = ({ column, row }: (typeof own)[number]) =>
            `M${frame.x(column - 0.5)} ${frame.y(row)}h${width}v${height}h${-width}z`;
          return [...group(own, ({ values }) => fillOf(values[now]))].map(([fill, alike], i) => (
            <path key={i} class="cells" d={alike.map(box).join("")} fill={fill} />
          ));
        },
        probe: (frame, px, py) => {
          const [column, row] = [Math.round(frame.invertX(px)), Math.floor(frame.invertY(py))];
          const cell = own.find((each) => each.column === column && each.row === row);
          const now = indexFor(run, name);
          if (!cell || now < 0) return undefined;
          const value = formatValue(shownName(name), cell.values[now]);
          return {
            layers: [cell.layer],
            activate: () => openLayer(cell.layer),
            tip: {
              title: describeMoment(run, now),
              rows: [{ label: cell.layer.names.get(run) ?? "", value, strong: true }],
              footer: "Click to open the layer",
            },
          };
        },
        rows: parts.length,
        xs: () => blocks.map((_, column) => column),
      };
    }),
    legend: [...colors.legend, { label: "No value", color: theme.value.grid, area: 1 }],
    notes: isNarrowed ? ["The colours span the layers shown, at this time."] : [],
    table: () => [
      ["run", "step", "layer", "block", "part", shownName(name)],
      ...cells.map(({ run, layer, index, part, values }) => {
        const now = indexFor(run, name);
        return [
          run.name,
          run.steps[now] ?? NaN,
          layer.names.get(run) ?? "",
          index,
          part.slice(1),
          values[now] ?? NaN,
        ];
      }),
    ],
  };
}
