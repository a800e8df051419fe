/** The frame of a heat map: named rows at the left, and an axis below. */

import * as Plot from "@observablehq/plot";
import { range } from "d3-array";
import type { Finding } from "../data/api";
import { shortName } from "../data/names";
import { textWidth } from "../format";
import { theme } from "../theme";
import { type Axis, MARGIN, type Size, xAxisMark } from "./axes";

const ROW_PIXELS = 28;
const LABEL_PIXELS = 15;
const TALLEST = 410;
const MOST_NAMED = 60;
const MARK_PIXELS = 10;

export interface StripLabel {
  name: string;
  severity?: Finding["severity"];
  /** Written on the row itself. */
  remark?: string;
}

/** Tall enough to name every row. Unless `namesAll`, many rows are packed, down to a pixel each. */
export function stripHeight(rows: number, namesAll = false): number {
  const usual = Math.min(TALLEST, Math.max(84, ROW_PIXELS * rows));
  const named = LABEL_PIXELS * (namesAll ? rows : Math.min(rows, MOST_NAMED));
  return MARGIN.top + MARGIN.bottom + Math.max(usual, named, rows);
}

/** `paint` gets the width that the names leave. With `left`, they get exactly that much. */
export function stripPlot(
  { width, height }: Size,
  labels: StripLabel[],
  paint: (width: number) => { x: Axis; image: Plot.Markish },
  left?: number,
): Plot.PlotOptions {
  const rows = labels.map((label, row) => ({ ...label, y: row + 0.5 }));
  const marked = rows.filter(({ severity }) => severity);
  const gap = 8 + (marked.length ? MARK_PIXELS : 0);
  // As many names as fit, the first and the last among them.
  const last = rows.length - 1;
  const stride = Math.ceil((LABEL_PIXELS * rows.length) / (height - MARGIN.top - MARGIN.bottom));
  const named = (last < 0 ? [] : [...range(0, last - stride + 1, stride), last]).map((row) => ({
    ...rows[row],
    name: shortName(rows[row].name, left ? left - gap - 4 : Math.min(300, width / 3)),
  }));
  const marginLeft = left ?? gap + 4 + Math.max(0, ...named.map(({ name }) => textWidth(name)));
  const { x, image } = paint(width - marginLeft - MARGIN.right);
  const { error, accent, grid, text } = theme.value;
  const at = { y: "y", frameAnchor: "left" } as const;
  return {
    marginLeft,
    x: { ...x.scale, axis: null },
    y: { type: "linear", domain: [rows.length || 1, 0], axis: null },
    color: { type: "identity" },
    marks: [
      image,
      xAxisMark(x, width - marginLeft),
      Plot.text(named, { ...at, text: "name", textAnchor: "end", dx: -gap }),
      Plot.text(
        named.filter(({ remark }) => remark),
        { ...at, text: "remark", dx: 8, fill: text, stroke: grid },
      ),
      Plot.dot(marked, {
        ...at,
        dx: -MARK_PIXELS,
        symbol: "triangle",
        r: 3.5,
        fill: ({ severity }) => (severity === "error" ? error : accent),
        ariaLabel: () => "finding",
      }),
    ],
  };
}
