import { deepEqual, equal, match } from "node:assert/strict";
import { beforeEach, test } from "node:test";
import { operate, pixelOf, type Spot } from "../src/chart/keys";
import type { Frame, PanelSpec } from "../src/chart/Panel";
import type { Mark } from "../src/data/api";
import {
  cursor,
  cursorLabel,
  moveCursorBy,
  moveCursorTo,
  setTime,
  visibleRange,
  whyAbsentNow,
} from "../src/data/time";
import { calmSteps, normsByLayer, openMark, overUsual } from "../src/data/trace";
import { showWholeRun, state } from "../src/state";
import { load } from "./plugin";

const mark = (step: number): Mark => ({
  kind: "spike",
  step,
  first: step - 4,
  last: step + 4,
  about: "",
});

beforeEach(() => {
  showWholeRun();
  state.view.value = "overview";
  state.axis.value = "step";
});

test("in Steps the cursor stops at every step, and other views keep their unit", async () => {
  const [run] = await load({ a: { traced: [1, 20] } });
  state.axis.value = "epoch";
  openMark(run, mark(13));
  moveCursorBy(1);
  deepEqual([cursorLabel.value, visibleRange.value], ["Step 14", [9, 17]]);
  setTime({ time: null });
  moveCursorBy(-1);
  equal(cursor.value, 17);
  state.view.value = "curves";
  deepEqual(
    [cursorLabel.value, visibleRange.value.map((end) => end.toFixed(1))],
    ["Epoch 1", ["0.9", "1.7"]],
  );
});

test("on a chart the arrow keys visit every value, however they are spaced", () => {
  const xs = Array.from({ length: 200 }, (_, i) => i + 1);
  const spec = { xs: () => xs } as Partial<PanelSpec> as PanelSpec;
  const frame = { left: 0, right: 6, top: 0, bottom: 1, x: Math.log } as Frame;
  const spot: Spot = [0, 0];
  const visited = xs.map(() => {
    const at = Math.floor(Math.exp(pixelOf(spec, frame, spot)[0]));
    operate({ key: "ArrowRight" } as KeyboardEvent, spec, frame, spot);
    return at;
  });
  deepEqual(visited, xs);
});

test("what is usual comes from before the leap in view, however close the zoom", () => {
  const before = (steps: number[], onset: number | null = null) =>
    calmSteps([mark(50), mark(300)], { count: steps.length, onset, steps, series: [] });
  deepEqual(
    [before([50, 51]), before([303]), before([40, 300])],
    [
      [46, 49],
      [296, 299],
      [46, 49],
    ],
  );
  // A leap that is no alarm has no mark.
  deepEqual(
    [before([201], 200), before([1], 1), before([201])],
    [[168, 199], undefined, undefined],
  );
});

test("a layer's usual norm is a median, and absent is not broken", () => {
  const norms = (...own: number[]) => {
    const values = Buffer.from(Float32Array.from(own).buffer).toString("base64");
    return normsByLayer({
      count: own.length,
      onset: null,
      steps: own,
      series: [{ layer: "a", values }],
    });
  };
  deepEqual(
    overUsual(norms(-1, 20, NaN), norms(1, 3, -1, 0)).get("a"),
    Float64Array.of(NaN, 10, Infinity),
  );
});

test("step 0 says why it has no gradients", async () => {
  const [run] = await load({ a: {} });
  equal(whyAbsentNow(run, "snr"), undefined);
  moveCursorTo(0);
  match(whyAbsentNow(run, "snr") ?? "", /before training/);
  equal(whyAbsentNow(run, "norm"), undefined);
});
