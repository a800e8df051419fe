import { deepEqual, equal, fail } from "node:assert/strict";
import { beforeEach, test } from "node:test";
import { outline, rows, spanOf, toggleBlock } from "../src/data/blocks";
import { layerLabel, layers } from "../src/data/layers";
import { families, patternOf } from "../src/data/repeats";
import { filtered, focused, followPart, selected, tickLayers } from "../src/data/selection";
import { resetTicks, state } from "../src/state";
import { load, weight } from "./plugin";

const labels = () => layers.value.map(layerLabel);
const many = (count: number, name: (i: number) => string) =>
  Array.from({ length: count }, (_, i) => name(i));

beforeEach(() => {
  state.filter.value = "";
  resetTicks();
  state.unfolded.value = [];
});

test("layers are matched by their keys, and one that a run lacks follows its predecessor", async () => {
  const layer = (name: string, key = name) => ({ name, key, kind: "Dense", activation: "" });
  await load({
    a: { layers: [layer("dense", "@0"), layer("mine"), layer("dense_1", "@1")] },
    b: { layers: [layer("dense_7", "@0"), layer("dense_8", "@1"), layer("extra")] },
  });
  deepEqual(labels(), ["dense · dense_7", "mine", "dense_1 · dense_8", "extra"]);
});

test("the record, and not a shape, says which layers have a kernel", async () => {
  const names = many(20, (i) => `l${i}`);
  await load({ a: { names, tensors: names.map((name, i) => weight(name, i % 8 === 3)) } });
  deepEqual(selected.value.map(layerLabel), ["l3", "l11", "l19"]);
  equal(focused.value?.name, "l3");
});

test("of a big model, eight layers from the first to the last are drawn", async () => {
  await load({ a: { names: many(50, (i) => `l${i}`) } });
  deepEqual(
    selected.value.map(layerLabel),
    many(8, (i) => `l${7 * i}`),
  );
});

test("a block folds into one row, which keeps both of its extremes", async () => {
  const names = many(45, (i) => `block${Math.floor(i / 3)}/part${i % 3}`);
  const values = { [names[0]]: [1, NaN, NaN], [names[1]]: [9, 2, NaN], [names[2]]: [2, 4, NaN] };
  const [run] = await load({ a: { names, values } });
  const [first] = rows.value;
  deepEqual([rows.value.length, first.label], [15, "block0"]);
  const span = spanOf(run, first, "norm");
  deepEqual([span?.low, span?.high], [Float64Array.of(1, 2, NaN), Float64Array.of(9, 4, NaN)]);
});

const PARTS = ["/norm", "/attn/query", "/attn/key", "/attn", ""];
const TRANSFORMER = many(120, (i) => `net/blocks/${Math.floor(i / 5)}${PARTS[i % 5]}`);

test("the tree nests, and lists a block once even if its layers are called apart", async () => {
  await load({ a: { names: ["embed", ...TRANSFORMER, "net/blocks/0/late"] } });
  const top = () =>
    outline.value.slice(0, 8).map(({ label, within }) => `${within.length} ${label}`);
  deepEqual(top().slice(0, 4), ["0 embed", "0 net/blocks", "1 net/blocks/0", "1 net/blocks/1"]);
  deepEqual([rows.value.length, rows.value[1].layers.length], [25, 6]);
  for (const row of [1, 2]) toggleBlock(rows.value[row].block ?? fail());
  deepEqual(top().slice(3), [
    "2 net/blocks/0/norm",
    "2 net/blocks/0/attn",
    "3 net/blocks/0/attn/query",
    "3 net/blocks/0/attn/key",
    "3 net/blocks/0/attn",
  ]);
  equal(rows.value.flatMap(({ layers }) => layers).length, 122);
});

test("a long flat model folds by tens", async () => {
  await load({ a: { names: many(45, (i) => `dense_${i}`) } });
  deepEqual([rows.value.length, rows.value[4].label], [5, "dense_40 … dense_44"]);
});

test("one part can be followed through all repeated blocks", async () => {
  await load({ a: { names: ["embed", ...TRANSFORMER] } });
  const [places] = families.value;
  deepEqual([...new Set(places.map(({ part }) => part))], PARTS.slice(0, 4));
  followPart(patternOf(places[0]));
  deepEqual(
    filtered.value.map(layerLabel),
    many(24, (i) => `net/blocks/${i}/norm`),
  );
});

test("ticking all or none leaves the layers that the filter hides as they were", async () => {
  await load({ a: { names: ["a1", "a2", "b1", "b2"] } });
  const after = (filter: string, isTicked: boolean) => {
    state.filter.value = filter;
    tickLayers(filtered.value, isTicked);
    state.filter.value = "";
    return selected.value.map(layerLabel).join();
  };
  deepEqual([after("a", false), after("2", false), after("a", true)], ["b1,b2", "b1", "a1,a2,b1"]);
});
