/** What the user has chosen. Each setting is a signal that is mirrored in TensorBoard's URL. */

import { batch, effect, type Signal, signal } from "@preact/signals";
import { onUrlChange, readUrl, writeUrl } from "./host";

export type Range = [number, number];
type Check = (value: unknown) => boolean;

const isText: Check = (value) => typeof value === "string";
const isFlag: Check = (value) => typeof value === "boolean";
const isTexts: Check = (value) => Array.isArray(value) && value.every(isText);
const isShare: Check = (value) => typeof value === "number" && value >= 0 && value < 1;
const isCount: Check = (value) => Number.isInteger(value) && (value as number) >= 0;
const isRange: Check = (value) =>
  Array.isArray(value) && value.length === 2 && value.every(Number.isFinite) && value[0] < value[1];

interface Setting {
  value: Signal<unknown>;
  /** Returns whether the URL held something new. */
  load(): boolean;
  /** Returns whether the URL has changed. */
  save(isNewPage?: boolean): boolean;
}

const settings: Setting[] = [];
let isLinked = false;

/** The runs that are ticked while the user has chosen none. A link must name them all the same. */
export const defaultRuns = signal<string[] | null>(null);

function setting<T>(key: string, fallback: T, check: Check, implied?: Signal<T>): Signal<T> {
  const plain = typeof fallback === "string";
  const encode = (value: T) => (plain ? String(value) : JSON.stringify(value));
  let inUrl = readUrl(key);
  isLinked ||= !!inUrl;
  const read = (): T => {
    try {
      const value = plain ? inUrl : JSON.parse(inUrl);
      return inUrl && check(value) ? value : fallback;
    } catch {
      return fallback;
    }
  };
  const value = signal(read());
  const load = () => {
    if (readUrl(key) === inUrl) return false;
    inUrl = readUrl(key);
    value.value = read();
    return true;
  };
  const save = (isNewPage?: boolean) => {
    const [before, text] = [inUrl, encode(value.value ?? implied?.value ?? fallback)];
    inUrl = text === encode(fallback) ? "" : text;
    writeUrl(key, inUrl, isNewPage);
    return inUrl !== before;
  };
  settings.push({ load, save, value });
  return value;
}

function choice<const T extends string>(key: string, ...options: [T, ...T[]]): Signal<T> {
  return setting(key, options[0], (value) => options.includes(value as T));
}

/** `null` leaves a choice to the dashboard. Times are in the unit of `heldIn`, or else of `axis`. */
export const state = {
  view: choice(
    "view",
    "overview",
    "runs",
    "task",
    "steps",
    "information",
    "snr",
    "curves",
    "layer",
  ),
  runs: setting<string[] | null>("runs", null, isTexts, defaultRuns),
  /** The run in question, where a view shows only one. */
  run: setting<string>("run", "", isText),
  /** The rule whose evidence was asked for in that run, and the marked part of the Task view. */
  rule: setting<string>("rule", "", isText),
  part: setting<string>("part", "", isText),
  compare: choice("compare", "beside", "overlay"),
  baseline: setting<string>("baseline", "", isText),
  values: choice("values", "relative", "absolute"),

  runFilter: setting<string>("runFilter", "", isText),
  runSort: setting<string>("runSort", "", isText),
  runsDescending: setting<boolean>("runsDescending", false, isFlag),
  runPage: setting<number>("runPage", 0, isCount),
  metrics: choice("metrics", "final", "best"),

  axis: choice("axis", "step", "epoch"),
  heldIn: choice("heldIn", "", "step", "epoch"),
  timeScale: choice("timeScale", "linear", "log"),
  time: setting<number | null>("time", null, Number.isFinite),
  zoom: setting<Range | null>("zoom", null, isRange),

  layers: setting<string[] | null>("layers", null, isTexts),
  /** The user's changes to `layers`, or to the default that each filter has. */
  ticked: setting<string[]>("ticked", [], isTexts),
  unticked: setting<string[]>("unticked", [], isTexts),
  filter: setting<string>("filter", "", isText),
  /** The part of the repeated blocks that is followed, for as long as it is also the filter. */
  followed: setting<string>("followed", "", isText),
  fold: setting<boolean | null>("fold", null, isFlag),
  unfolded: setting<string[]>("unfolded", [], isTexts),
  folded: setting<string[]>("folded", [], isTexts),
  family: setting<string>("family", "", isText),
  tensor: setting<string>("tensor", "", isText),
  layer: setting<string>("layer", "", isText),

  heat: setting<string>("heat", "", isText),
  sort: setting<string>("sort", "", isText),
  descending: setting<boolean>("descending", false, isFlag),
  page: setting<number>("page", 0, isCount),

  plane: choice("plane", "paths", "chain"),
  pathColor: choice("pathColor", "time", "layer"),
  planeX: setting<Range | null>("planeX", null, isRange),
  planeY: setting<Range | null>("planeY", null, isRange),

  norms: choice("norms", "relative", "absolute"),
  relative: setting<boolean>("relative", false, isFlag),
  statistics: setting<string[] | null>("statistics", null, isTexts),
  separate: setting<boolean>("separate", false, isFlag),
  smoothing: setting<number>("smoothing", 0, isShare),
  valueScale: choice("valueScale", "auto", "linear", "log"),
  distribution: choice("distribution", "bands", "histogram"),
};

export type View = typeof state.view.value;

let isRestoring = false;

/** Counts the times that the address has changed the state, as Back and Forward do. */
export const restores = signal(0);

/** A table starts on its first page when the user changes its rows, but not when Back does. */
function restartOn(page: Signal<number>, causes: Signal<unknown>[]) {
  let isFirst = true;
  effect(() => {
    for (const cause of causes) cause.value;
    if (!isFirst && !isRestoring) page.value = 0;
    isFirst = false;
  });
}

restartOn(state.page, [state.filter, state.fold, state.sort, state.descending, state.runs]);
restartOn(state.runPage, [state.runFilter, state.runSort, state.runsDescending]);

/** Goes back to the layers that are ticked by default, or to exactly these. */
export function resetTicks(keys: string[] | null = null) {
  batch(() => {
    state.layers.value = keys;
    state.ticked.value = [];
    state.unticked.value = [];
  });
}

/** Ends the cursor, the zooms and the ticks, which were set to look at one run and suit no other. */
export function showWholeRun() {
  const { time, zoom, planeX, planeY } = state;
  batch(() => {
    for (const each of [time, zoom, planeX, planeY]) each.value = null;
    state.heldIn.value = "";
    state.run.value = "";
    state.rule.value = "";
    resetTicks();
  });
}

const settingOf = (value: Signal<unknown>) =>
  settings.find((each) => each.value === value) as Setting;

/** Starts on this view, unless a link or the user has chosen something. */
export function openOn(view: View) {
  if (isLinked) return;
  isLinked = true;
  state.view.value = view;
  settingOf(state.view).save();
}

export function mirrorInUrl() {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const save = () => {
    // Another view or layer is another page. The first change opens it, and the rest join it.
    [state.view, state.layer].some((value) => settingOf(value).save(true));
    for (const each of settings) each.save();
  };
  const saveSoon = () => {
    // Browsers ration history updates, and a dragged slider would use them up.
    clearTimeout(timer);
    timer = setTimeout(save, 150);
  };
  // What a link got wrong is put right without a new page.
  for (const each of settings) each.save();
  effect(() => {
    for (const { value } of [...settings, { value: defaultRuns }]) value.value;
    saveSoon();
  });
  // Back must work at once, so a new page does not wait, nor does a table's place on the old one.
  effect(() => {
    for (const value of [state.view, state.layer, state.page, state.runPage]) value.value;
    queueMicrotask(save);
  });
  onUrlChange(() => {
    isRestoring = true;
    try {
      batch(() => {
        if (settings.filter(({ load }) => load()).length) restores.value++;
      });
    } finally {
      isRestoring = false;
    }
    saveSoon();
  });
}

/** A copy of `list` with `items` added or removed. */
export function toggled(list: string[], items: string[], present: boolean): string[] {
  const changed = new Set(items);
  const others = list.filter((item) => !changed.has(item));
  return present ? [...others, ...items] : others;
}
