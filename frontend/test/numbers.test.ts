import { deepEqual, equal, match, ok } from "node:assert/strict";
import { test } from "node:test";
import { exactAxis, extent } from "../src/chart/axes";
import { csvCell, fileName } from "../src/chart/download";
import { smoothed } from "../src/chart/lines";
import { unpack } from "../src/data/api";
import { formatNumber, listed, matcher } from "../src/format";
import { sortedBy } from "../src/sorting";

test("packed values are read at either width", () => {
  for (const values of [Float32Array.of(0.5, NaN), Float64Array.of(1e-300, NaN)]) {
    deepEqual(unpack(Buffer.from(values.buffer).toString("base64"), 2), values);
  }
});

test("a number gets an exponent only where it would be long without one", () => {
  const texts = [0, 0.012345, 12345.6, 1.5e-7, 2e9, NaN].map((value) => formatNumber(value));
  deepEqual(texts, ["0", "0.0123", "12,346", "1.5e-7", "2e9", "–"]);
});

test("a long list of names ends in a count", () => {
  const lists = ["a", "abc", "abcde"].map((letters) => listed([...letters]));
  deepEqual(lists, ["a", "a, b and c", "a, b and 3 more"]);
});

test("a filter is a regular expression, or else plain text", () => {
  const names = ["Conv_1", "dense", "f(x)"];
  deepEqual(names.filter(matcher("^conv|se$")), ["Conv_1", "dense"]);
  deepEqual(names.filter(matcher("(")), ["f(x)"]);
});

test("names stay text in a CSV file", () => {
  const cells = ["=1+1", "-a", 'a,"b"', -1, NaN].map(csvCell);
  deepEqual(cells, ["'=1+1", "'-a", '"a,""b"""', "-1", ""]);
});

test("smoothing starts without bias, keeps gaps, and averages logarithms on a log axis", () => {
  deepEqual(smoothed(Float64Array.of(3, NaN, 6), 0.5, false), Float64Array.of(3, NaN, 5));
  ok(Math.abs(smoothed(Float64Array.of(1, 1000), 0.5, true)[1] - 100) < 1e-9);
});

test("an axis covers the finite values, with ticks at decades on a log scale", () => {
  const domain = extent([[NaN, 1e-6, Infinity], [1e-3]]);
  deepEqual(domain, [1e-6, 1e-3]);
  const axis = exactAxis("", domain, true);
  deepEqual(axis.ticks(3), [1e-6, 1e-5, 1e-4, 1e-3]);
  equal(axis.format(1e-3), "1e-3");
});

test("a file's name keeps the end of the layer's, and the time", () => {
  equal(fileName(["../a/b_1", "Weights: kernel", "Step 1,200"]), "a-b_1-weights-kernel-step-1200");
  match(fileName([`${"x".repeat(300)}/7`, "Epoch 2.5"]), /^x{48}-7-epoch-2\.5$/);
});

test("sorting puts what is absent last, in either direction", () => {
  const values = [2, NaN, Infinity, undefined, 10, -1];
  deepEqual(
    sortedBy(values, (value) => value, false),
    [-1, 2, 10, Infinity, NaN, undefined],
  );
  deepEqual(
    sortedBy(values, (value) => value, true),
    [Infinity, 10, 2, -1, NaN, undefined],
  );
});
