/** Which layers pass the filter, which are drawn as lines, and which is under the pointer. */

import { batch, computed, effect, signal } from "@preact/signals";
import { matcher } from "../format";
import { resetTicks, state, toggled } from "../state";
import { type Layer, layers, tensorsOf } from "./layers";
import { coveringNames, includes } from "./patterns";
import { patternOf, places } from "./repeats";
import type { Run } from "./run";
import { runs } from "./runs";

const MOST_LINES_BY_DEFAULT = 12;
const SAMPLED_LINES = 8;

/** Up to so many parts of the repeated blocks are drawn in every block, if a pattern names them. */
const MOST_PARTS = 12;

/** The layers that play a part, with those inside them. */
function playing(part: string): Layer[] {
  const own = [...places.value.values()].filter((place) => patternOf(place) === part);
  const names = new Map(
    runs.value.map((run) => [run, new Set(own.map(({ layer }) => layer.names.get(run)))]),
  );
  return layers.value.filter((layer) =>
    [...layer.names].some(([run, name]) =>
      coveringNames(name).some((outer) => names.get(run)?.has(outer)),
    ),
  );
}

/** In PyTorch, `include=` also takes dots between the names. */
function included(pattern: string): Layer[] {
  const [plain, dotted] = [pattern, pattern.replaceAll(".", "/")].map(includes);
  const tensors = (run: Run, layer: Layer) => tensorsOf(run, layer).map(({ name }) => name);
  return layers.value.filter((layer) =>
    [...layer.names].some(([run, name]) =>
      (run.info.framework === "torch" ? dotted : plain)(name, tensors(run, layer)),
    ),
  );
}

function containing(text: string): Layer[] {
  const matches = matcher(text);
  return layers.value.filter((layer) => [...layer.names.values()].some(matches));
}

/** The first reading of the filter that finds a layer counts. */
export const filtered = computed(() => {
  const filter = state.filter.value.trim();
  const isPattern = /[*?[/.]/.test(filter);
  // As a regular expression, "x*" would find every layer.
  const hasWildcard = /[\w/]\*/.test(filter) && !/[\\|^$(]/.test(filter);
  const readings = [
    filter === state.followed.value && playing,
    isPattern && included,
    // A pattern may leave out the start of the names, such as "model/".
    isPattern && (() => included(`*/${filter}`)),
    hasWildcard ? () => included(`*${filter}*`) : containing,
  ];
  for (const read of readings) {
    const found = read ? read(filter) : [];
    if (found.length) return found;
  }
  return [];
});

/** Shows one part of all the repeated blocks, whatever was ticked; with "", all parts again. */
export function followPart(part: string) {
  batch(() => {
    state.followed.value = part;
    state.filter.value = part;
    if (part) resetTicks();
  });
}

const hasKernel = (layer: Layer) =>
  [...layer.names.keys()].some((run) => tensorsOf(run, layer).some(({ is_kernel }) => is_kernel));

/** All of a small model; of a big one, a few layers with kernels from the first to the last. */
function readable(candidates: Layer[]): Layer[] {
  if (candidates.length <= MOST_LINES_BY_DEFAULT) return candidates;
  const kernels = candidates.filter(hasKernel);
  const pool = kernels.length > 1 ? kernels : candidates;
  if (pool.length <= MOST_LINES_BY_DEFAULT) return pool;
  const stride = (pool.length - 1) / (SAMPLED_LINES - 1);
  return Array.from({ length: SAMPLED_LINES }, (_, i) => pool[Math.round(i * stride)]);
}

const usual = (candidates: Layer[]) =>
  new Set(runs.value.flatMap((run) => readable(candidates.filter(({ names }) => names.has(run)))));

/** Whether the filter picks parts of the repeated blocks, which are then compared in all blocks. */
const isOfParts = computed(() => {
  const own = filtered.value.flatMap((layer) => places.value.get(layer) ?? []);
  if (own.length < filtered.value.length || own.length === layers.value.length) return false;
  return new Set(own.map(patternOf)).size <= (state.filter.value.includes("*") ? MOST_PARTS : 1);
});

/** What is ticked before the user's changes. A link may name only layers that are gone. */
const preset = computed(() => {
  const keys = new Set(state.layers.value);
  const own = layers.value.filter(({ key }) => keys.has(key));
  if (state.layers.value && (own.length || !keys.size)) return new Set(own);
  return isOfParts.value ? new Set(filtered.value) : usual(filtered.value);
});

export const selected = computed(() => {
  const [ticked, unticked] = [new Set(state.ticked.value), new Set(state.unticked.value)];
  return filtered.value.filter(
    (layer) => ticked.has(layer.key) || (preset.value.has(layer) && !unticked.has(layer.key)),
  );
});

export const hasTicks = computed(
  () => !!(state.layers.value || state.ticked.value.length || state.unticked.value.length),
);

/** Decides on these layers only. The others go on following the default of each filter. */
export function tickLayers(group: Layer[], isTicked: boolean) {
  const keys = group.map(({ key }) => key);
  if (group.length === layers.value.length) return resetTicks(isTicked ? keys : []);
  batch(() => {
    state.ticked.value = toggled(state.ticked.value, keys, isTicked);
    state.unticked.value = toggled(state.unticked.value, keys, !isTicked);
  });
}

/** The subject of the Layer view. */
export const focused = computed<Layer | undefined>(
  () =>
    layers.value.find(({ key }) => key === state.layer.value) ??
    filtered.value.find(hasKernel) ??
    filtered.value[0] ??
    layers.value[0],
);

/** The layers before and after this one, of those that pass the filter. */
export const neighboursOf = ({ index }: Layer) => [
  filtered.value.findLast((other) => other.index < index),
  filtered.value.find((other) => other.index > index),
];

export function openLayer(layer: Layer) {
  batch(() => {
    state.layer.value = layer.key;
    state.view.value = "layer";
    hover([]);
  });
}

export const hovered = signal<Layer[]>([]);

/** The element whose layers are highlighted, unless a chart has highlighted them. */
let source: Element | undefined;

export function hover(group: Layer[], element?: Element) {
  source = element;
  const now = hovered.peek();
  if (group.length !== now.length || group[0] !== now[0]) hovered.value = group;
}

/** Whatever carries these classes is highlighted with its layers. */
export const layerClass = (group: Layer[]) => group.map(({ index }) => `layer-${index}`).join(" ");

/** Handlers that highlight layers while an element has the pointer or the focus. */
export function hoverProps(group: Layer[]) {
  const enter = (event: Event) => hover(group, event.currentTarget as Element);
  const leave = () => hover([]);
  // No event says that an element has left the page, or that it now stands for other layers.
  const ref = (element: Element | null) => {
    if (element && element === source) hover(group, element);
    else if (source) queueMicrotask(() => source && !source.isConnected && leave());
  };
  return { ref, onPointerEnter: enter, onPointerLeave: leave, onFocusIn: enter, onFocusOut: leave };
}

/** Highlights through one style sheet, so that hovering redraws no chart. */
export function highlightThrough(sheet: HTMLStyleElement) {
  effect(() => {
    const lit = `:is(${hovered.value.map(({ index }) => `.layer-${index}`)})`;
    sheet.textContent = hovered.value.length
      ? `.panel:has(.mark${lit}) .mark:not(${lit}) { opacity: 0.13 }
         .entry${lit} { background: var(--highlight) }`
      : "";
  });
}
