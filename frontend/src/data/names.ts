/** Shortens a layer's name without losing what tells it from the others, such as its block. */

import { computed } from "@preact/signals";
import { greatest, group } from "d3-array";
import { textWidth } from "../format";
import { layers } from "./layers";

/** A "common" piece gives way first, then a "telling" one and the "last". A "kept" one never does. */
export interface Piece {
  text: string;
  role: "common" | "telling" | "last" | "kept";
}

const NUMBER = /^\d+(?:[a-z]?[/_.-])?$/;
/** An ellipsis would save nothing on so few letters. */
const SHORT = 2;

/** "layers/11/mlp/fc" becomes "layers/", "11/", "mlp/" and "fc". */
const split = (name: string): string[] =>
  name.match(/\d+(?:[a-z]?[/_.-])?|[^\d/]*\/|[^\d/]+/g) ?? [];

/** The starts of names that end in the one piece by which two layers differ: "model/encoder/". */
const forks = computed(() => {
  const names = new Set(layers.value.flatMap((layer) => [...layer.names.values()]));
  const cuts = [...names].map(split).flatMap((texts) =>
    texts.map((_, i) => ({
      start: texts.slice(0, i + 1).join(""),
      rest: texts.with(i, "*").join(""),
    })),
  );
  const twins = [...group(cuts, ({ rest }) => rest).values()].filter(({ length }) => length > 1);
  return new Set(twins.flat().map(({ start }) => start));
});

export function piecesOf(name: string): Piece[] {
  const texts = split(name);
  const last = texts.findLastIndex((text) => !NUMBER.test(text) && text.length > SHORT);
  return texts.map((text, i) => {
    if (NUMBER.test(text) || text.length <= SHORT) return { text, role: "kept" };
    if (i === last && !text.endsWith("/")) return { text, role: "last" };
    return { text, role: forks.value.has(texts.slice(0, i + 1).join("")) ? "telling" : "common" };
  });
}

/** "…11/…q_proj", for a chart, where no style sheet can cut a text. */
export function shortName(name: string, width: number, measure = textWidth): string {
  if (measure(name) <= width) return name;
  const pieces = piecesOf(name).map((piece) => ({ ...piece, letters: [...piece.text] }));
  const written = () =>
    pieces
      .map(({ text, role, letters }) => {
        const left = letters.join("");
        return left === text ? text : role === "last" ? `…${left}` : `${left}…`;
      })
      .join("")
      .replace(/…+/g, "…");
  const cuttable = pieces.filter(({ role }) => role === "telling" || role === "last");
  while (measure(written()) > width) {
    const common = pieces.find(({ role, letters }) => role === "common" && letters.length);
    const longest = greatest(cuttable, ({ letters }) => letters.length);
    if (common) common.letters = [];
    else if (!longest?.letters.length) break;
    else if (longest.role === "last") longest.letters.shift();
    else longest.letters.pop();
  }
  return written();
}
