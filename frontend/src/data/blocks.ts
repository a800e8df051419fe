/** The model as a tree of blocks, each of which folds into one row. */

import { computed } from "@preact/signals";
import { group, range } from "d3-array";
import { plural } from "../format";
import { state, toggled } from "../state";
import { shownCurve } from "./baseline";
import { type Layer, layerLabel, layers } from "./layers";
import type { Curve, Run } from "./run";
import { filtered } from "./selection";

const FOLD_ABOVE = 40;
const CHUNK = 10;

export interface Block {
  name: string;
  layers: Layer[];
  children: Node[];
  /** It is too large to say much as one row, so it starts unfolded. */
  isLarge: boolean;
}

type Node = Block | Layer;

/** A line of the sidebar, the heat map or the table: one layer, or a block. */
export interface Row {
  label: string;
  layers: Layer[];
  block?: Block;
  /** The blocks around it, the outermost first. */
  within: Block[];
}

const isBlock = (node: Node): node is Block => "children" in node;

/** Flat names that carry their block, as `conv2_block1_1_bn` and `block5a_dwconv` do. */
const NAMED_BLOCK =
  /^(.*(?:block|stage|layer|stack)_?\d+[a-z]?|[a-z]+_?\d+[a-z]?)(?=[_.-]\w*[a-z])/i;

/** `members` all lie inside the same `depth` enclosing layers. */
function branches(members: Layer[], total: number, depth = 0): Node[] {
  const pathOf = ({ name }: Layer, length: number) => name.split("/", length).join("/");
  const inner = members.filter((layer) => pathOf(layer, depth + 1) !== layer.name);
  const enclosing = new Set(inner.map((layer) => pathOf(layer, depth + 1)));
  const blockOf = (layer: Layer) => {
    if (enclosing.has(pathOf(layer, depth + 1))) return pathOf(layer, depth + 1);
    const own = layer.name.split("/")[depth]?.match(NAMED_BLOCK)?.[1];
    return own ? `${depth ? `${pathOf(layer, depth)}/` : ""}${own}` : layer;
  };
  const nodes = [...group(members, blockOf)].map(([name, own]): Node => {
    if (typeof name !== "string" || own.length === 1) return own[0];
    const children = enclosing.has(name) ? branches(own, total, depth + 1) : chunked(own, total);
    if (children.length === 1) return children[0];
    const isLarge = own.length > Math.min(FOLD_ABOVE, total / 3) && children.some(isBlock);
    return { name, layers: own, children, isLarge };
  });
  return chunked(nodes, total);
}

/** A long row of layers without any structure folds by tens. */
function chunked(nodes: Node[], total: number): Node[] {
  const stretches: Node[][] = [];
  for (const node of nodes) {
    const last = stretches.at(-1);
    if (last && !isBlock(last[0]) && !isBlock(node)) last.push(node);
    else stretches.push([node]);
  }
  return stretches.flatMap((stretch) => {
    if (total <= FOLD_ABOVE || stretch.length <= Math.min(FOLD_ABOVE, total / 3)) return stretch;
    return range(0, stretch.length, CHUNK).map((start) => {
      const own = stretch.slice(start, start + CHUNK) as Layer[];
      const name = `${own[0].name} … ${own.at(-1)?.name.split("/").pop()}`;
      return own.length > 1 ? { name, layers: own, children: own, isLarge: false } : own[0];
    });
  });
}

const tree = computed(() => branches(layers.value, layers.value.length));

export const hasBlocks = computed(() => tree.value.some(isBlock));
export const folding = computed(
  () => hasBlocks.value && (state.fold.value ?? filtered.value.length > FOLD_ABOVE),
);

const choiceFor = (block: Block) => (block.isLarge ? state.folded : state.unfolded);

export const isUnfolded = (block: Block) =>
  choiceFor(block).value.includes(block.name) !== block.isLarge;

export function toggleBlock(block: Block) {
  const { value } = choiceFor(block);
  choiceFor(block).value = toggled(value, [block.name], !value.includes(block.name));
}

export const clickHint = ({ block, layers: own }: Row) =>
  block ? `Click to unfold ${plural(own.length, "layer")}` : "Click to open the layer";

export const layerRow = (layer: Layer, within: Block[] = []): Row => ({
  label: layerLabel(layer),
  layers: [layer],
  within,
});

/** The filtered layers as a tree. An unfolded block is followed by what it holds. */
export const outline = computed(() => {
  if (!folding.value) return filtered.value.map((layer) => layerRow(layer));
  const passes = new Set(filtered.value);
  const rowsOf = (node: Node, within: Block[]): Row[] => {
    const own = (isBlock(node) ? node.layers : [node]).filter((layer) => passes.has(layer));
    if (!isBlock(node) || own.length < 2) return own.map((layer) => layerRow(layer, within));
    const inside = isUnfolded(node) ? node.children : [];
    return [
      { label: node.name, layers: own, block: node, within },
      ...inside.flatMap((child) => rowsOf(child, [...within, node])),
    ];
  };
  return tree.value.flatMap((node) => rowsOf(node, []));
});

/** Each filtered layer is in exactly one of these. */
export const rows = computed(() =>
  outline.value.filter(({ block }) => !block || !isUnfolded(block)),
);

/** The least and the greatest value of a row's layers, at each measurement. */
export interface Span {
  low: Float64Array;
  high: Float64Array;
}

export function spanOf(run: Run, { layers: own }: Row, statistic: string): Span | undefined {
  const curves = own.flatMap((layer) => shownCurve(run, layer, statistic) ?? []);
  if (curves.length < 2) return curves[0] && { low: curves[0].values, high: curves[0].values };
  const known = spans.get(curves[0]);
  if (known?.curves.length === curves.length && known.curves.every((c, i) => c === curves[i])) {
    return known;
  }
  const [low, high] = [curves[0].values.slice(), curves[0].values.slice()];
  for (const { values } of curves) {
    for (let i = 0; i < values.length; i++) {
      if (values[i] < low[i] || Number.isNaN(low[i])) low[i] = values[i];
      if (values[i] > high[i] || Number.isNaN(high[i])) high[i] = values[i];
    }
  }
  return spans.set(curves[0], { curves, low, high }).get(curves[0]);
}

/** By a block's first curve. Each run that arrives has the rows of all the others asked for again. */
const spans = new WeakMap<Curve, Span & { curves: Curve[] }>();
