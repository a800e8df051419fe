import { deepEqual, equal } from "node:assert/strict";
import { beforeEach, test } from "node:test";
import cases from "../../tests/fixtures/patterns.json";
import { shortName } from "../src/data/names";
import { includes } from "../src/data/patterns";
import { tickRuns } from "../src/data/runs";
import {
  filtered,
  focused,
  followPart,
  neighboursOf,
  selected,
  tickLayers,
} from "../src/data/selection";
import { resetTicks, showWholeRun, state } from "../src/state";
import { load } from "./plugin";

const PARTS = ["norm", "self_attn/q_proj", "self_attn/norm", "mlp/up_proj", "mlp/down_proj", "mlp"];
const inBlocks = (count: number, ...parts: string[]) =>
  Array.from({ length: count }, (_, i) => parts.map((part) => `model/layers/${i}/${part}`)).flat();
const namesOf = (layers: ({ name: string } | undefined)[]) => layers.map((layer) => layer?.name);
const transformer = (blocks = 12) =>
  load({ a: { names: ["embed", ...inBlocks(blocks, ...PARTS)] } });

beforeEach(() => {
  followPart("");
  showWholeRun();
});

test("a pattern means what it means in include=", () => {
  deepEqual(
    cases.filter(({ pattern, layer, matches }) => includes(pattern)(layer, ["weight"]) !== matches),
    [],
  );
});

test("the filter takes a pattern, else a pattern's end, else a regular expression", async () => {
  await transformer();
  for (const [filter, names] of Object.entries({
    "*/mlp/down_proj": inBlocks(12, "mlp/down_proj"),
    "model/layers/*/norm": inBlocks(12, "norm", "self_attn/norm"),
    "layers/*/mlp": inBlocks(12, ...PARTS.slice(3)),
    "model/layers/1": PARTS.map((part) => `model/layers/1/${part}`),
    " layers/1": PARTS.map((part) => `model/layers/1/${part}`),
    "x*": [],
    "own*j": inBlocks(12, "mlp/down_proj"),
    "s/[01]/.*up": inBlocks(2, "mlp/up_proj"),
  })) {
    state.filter.value = filter;
    deepEqual(namesOf(filtered.value), names);
  }
});

test("in PyTorch a pattern may have dots, as in include=", async () => {
  await load({ a: { names: inBlocks(12, ...PARTS), framework: "torch" } });
  state.filter.value = "*.mlp.down_proj";
  deepEqual(namesOf(filtered.value), inBlocks(12, "mlp/down_proj"));
  state.filter.value = "model.layers.1";
  equal(filtered.value.length, PARTS.length);
});

test("a part is followed with its children in all blocks, whatever was ticked", async () => {
  await transformer(24);
  tickLayers(filtered.value, false);
  followPart("model/layers/*/mlp");
  deepEqual(namesOf(selected.value), inBlocks(24, ...PARTS.slice(3)));
  followPart("model/layers/*/norm");
  deepEqual(namesOf(selected.value), inBlocks(24, "norm"));
  equal(focused.value?.name, "model/layers/0/norm");
  deepEqual(namesOf(neighboursOf(filtered.value[0])), [undefined, "model/layers/1/norm"]);
});

test("unticking one layer decides nothing about those that a filter brings up later", async () => {
  await transformer();
  tickLayers([selected.value[0]], false);
  equal(selected.value.length, 7);
  state.filter.value = "down_proj";
  deepEqual(namesOf(selected.value), inBlocks(12, "mlp/down_proj"));
});

test("a shortened name keeps its block and whatever else tells it from the others", async () => {
  const own = inBlocks(12, "self_attn/q_proj", "self_attn/k_proj");
  const names = ["encoder", "decoder"].flatMap((side) => own.map((name) => `net/${side}/${name}`));
  await load({ a: { names } });
  const within = (letters: number) =>
    names.map((name) => shortName(name, letters, ({ length }) => length));
  equal(within(32)[22], "…encoder/…11/self_attn/q_proj");
  equal(within(17)[22], "…encod…11/…q_proj");
  equal(new Set(within(17)).size, names.length);
});

test("the cursor, zoom and ticks end with the run that they were set for", async () => {
  await load({ a: {}, b: {}, c: {} });
  [state.run.value, state.time.value, state.zoom.value] = ["a", 10, [5, 15]];
  resetTicks(["a"]);
  const place = () => [state.time.value, state.zoom.value, state.layers.value];
  tickRuns(["b"], false);
  deepEqual(place(), [10, [5, 15], ["a"]]);
  tickRuns(["a"], false);
  deepEqual(place(), [null, null, null]);
});
