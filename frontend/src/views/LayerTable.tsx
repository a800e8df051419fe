/** A sortable table of layers: each statistic's value at the time cursor, beside its history. */

import { computed } from "@preact/signals";
import { sum } from "d3-array";
import { Download, placeholder } from "../chart/Card";
import { downloadCsv } from "../chart/download";
import { Swatch } from "../chart/Legend";
import { tablesOf } from "../chart/lines";
import { Sparkline } from "../chart/Sparkline";
import { shownName, shownRuns } from "../data/baseline";
import { isUnfolded, layerRow, outline, type Row, spanOf, toggleBlock } from "../data/blocks";
import { describe, formatValue, layerStatistics } from "../data/catalog";
import { lacksGradient, layerColor, layerType, tensorsOf } from "../data/layers";
import { type Run, sizeOf } from "../data/run";
import { runColor, runs } from "../data/runs";
import { filtered, hoverProps, layerClass, openLayer } from "../data/selection";
import { cursorLabel, indexFor, indexNow, isAtCursor, whyAbsentNow } from "../data/time";
import { formatCompact, formatCount, plural } from "../format";
import { Icon } from "../shell/Icon";
import { Name, RunName } from "../shell/Name";
import { paged } from "../shell/Pager";
import { SortHeading } from "../shell/SortHeading";
import { sortedBy } from "../sorting";
import { state } from "../state";
import { SeverityMark } from "./Findings";
import { heatStatistic } from "./HeatMap";

const PAGE = 20;
const USUAL = [
  "weight_norm",
  "grad_norm",
  "update_ratio",
  "grad_snr",
  "activation_std",
  "dead_fraction",
];

const columns = computed(() =>
  [...new Set([...USUAL, heatStatistic.value])].filter((name) =>
    layerStatistics.value.includes(name),
  ),
);

interface Entry extends Row {
  run: Run;
}

const isHeading = ({ block }: Row) => !!block && isUnfolded(block);

function entriesOf(rows: Row[]): Entry[] {
  return rows.flatMap((row) =>
    shownRuns.value
      .flatMap((run) => {
        const layers = row.layers.filter((layer) => layer.names.has(run));
        const label = row.block ? row.label : (layers[0]?.names.get(run) as string);
        return layers.length ? { ...row, label, layers, run } : [];
      })
      .slice(0, isHeading(row) ? 1 : undefined),
  );
}

const asTree = computed(() =>
  entriesOf(outline.value.filter((row) => !(isHeading(row) && row.block?.isLarge))),
);
/** Sorting and downloads are of single layers, so that no block stands in for an extreme. */
const singly = computed(() => entriesOf(filtered.value.map((layer) => layerRow(layer))));

const parametersOf = ({ run, layers }: Entry) =>
  sum(
    layers.flatMap((layer) => tensorsOf(run, layer)),
    (t) => (t.role === "weight" ? sizeOf(t) : 0),
  );

/** Reads each layer's value of a statistic at the cursor. */
function valueNow(name: string) {
  const now = new Map(shownRuns.value.map((run) => [run, indexFor(run, name)]));
  return (entry: Entry) =>
    spanOf(entry.run, entry, name)?.high[now.get(entry.run) as number] ?? NaN;
}

function ordered(unsorted: Entry[]): Entry[] {
  const [sort, descending] = [state.sort.value, state.descending.value];
  if (sort === "parameters") return sortedBy(singly.value, parametersOf, descending);
  if (columns.value.includes(sort)) return sortedBy(singly.value, valueNow(sort), descending);
  return descending ? singly.value.toReversed() : unsorted;
}

function save() {
  const readers = columns.value.map(valueNow);
  // A run's last measurement may have no gradients, so those columns have a step of their own.
  const stepOf = (run: Run, index: number) => run.steps[index] ?? NaN;
  downloadCsv(
    ["layers", cursorLabel.value],
    [
      [
        "run",
        "step",
        "epoch",
        "layer",
        "parameters",
        ...columns.value.map(shownName),
        "gradient_step",
      ],
      ...ordered(singly.value).map((entry) => [
        entry.run.name,
        stepOf(entry.run, indexNow(entry.run)),
        entry.run.epochs[indexNow(entry.run)] ?? NaN,
        entry.label,
        parametersOf(entry),
        ...readers.map((read) => read(entry)),
        stepOf(entry.run, indexFor(entry.run, "grad_norm")),
      ]),
    ],
  );
}

export function LayerTable() {
  // The heat map is above, so it gets TensorBoard's attention first.
  const waiting =
    placeholder(tablesOf(heatStatistic.value)) ?? placeholder(tablesOf(...columns.value));
  return (
    <section class="card" aria-label="Layer table">
      {waiting ?? <Table />}
    </section>
  );
}

function Table() {
  const { sort, descending } = state;
  const sorted = ordered(asTree.value);
  const [page, pager] = paged(sorted, PAGE, "the layer table", state.page);
  const several = runs.value.length > 1;
  const hasEarlier = shownRuns.value.some((run) =>
    columns.value.some((name) => !isAtCursor(run, indexFor(run, name))),
  );
  const absence = shownRuns.value
    .flatMap((run) => columns.value.map((name) => whyAbsentNow(run, name)))
    .find(Boolean);
  const sorting = { sort, descending, largestFirst: true };
  return (
    <>
      <header>
        <h2>Layers at {cursorLabel.value.toLowerCase()}</h2>
        <div class="card-actions">
          <Download format="CSV" of="the layer table" save={save} />
        </div>
      </header>
      <p class="hint">
        Each value stands beside its whole history, on a scale of its own.
        {shownRuns.value.length < runs.value.length &&
          " × marks a ratio to the baseline, and a sign a difference from it."}
        {sorted.some(({ block }) => block) &&
          " A block shows its greatest value above its least. Sorting lists single layers."}
        {hasEarlier && " Grey values are the last that were measured before this time."}
        {absence && ` ${absence}`}
      </p>
      <div class="table layer-table">
        <table>
          <thead>
            <tr>
              <SortHeading
                column=""
                label="Layer"
                about="In forward order"
                {...sorting}
                largestFirst={false}
              />
              {several && (
                <th scope="col" class="run">
                  Run
                </th>
              )}
              <SortHeading
                column="parameters"
                label="Params"
                about="Elements of all the layer’s variables"
                class="count"
                {...sorting}
              />
              {columns.value.map((name) => (
                <SortHeading
                  key={name}
                  column={name}
                  label={describe(name).label}
                  about={describe(shownName(name)).about}
                  {...sorting}
                />
              ))}
            </tr>
          </thead>
          <tbody>
            {page.map((entry, position) => (
              <tr
                key={position}
                class={`entry ${isHeading(entry) ? "" : layerClass(entry.layers)}`}
                {...hoverProps(entry.layers)}
              >
                <Subject entry={entry} />
                {isHeading(entry) ? (
                  <td colSpan={+several + 1 + columns.value.length} />
                ) : (
                  <>
                    {several && (
                      <td class="run">
                        <span class="cell">
                          <Swatch color={runColor(entry.run.name)} />
                          <RunName name={entry.run.name} />
                        </span>
                      </td>
                    )}
                    <td class="count">
                      {parametersOf(entry) > 0 && formatCompact(parametersOf(entry))}
                    </td>
                    {columns.value.map((name) => (
                      <Value
                        key={name}
                        entry={entry}
                        name={name}
                        index={indexFor(entry.run, name)}
                      />
                    ))}
                  </>
                )}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {!sorted.length && <p class="blank">No layer passes the filter.</p>}
      {pager}
    </>
  );
}

function Value({ entry, name, index }: { entry: Entry; name: string; index: number }) {
  const { run, layers } = entry;
  const span = spanOf(run, entry, name);
  if (!span) {
    const isIdle = layers.some((layer) => lacksGradient(run, layer, name));
    return <td class="earlier">{isIdle && "no gradient"}</td>;
  }
  const statistic = shownName(name);
  const lines =
    span.low === span.high || describe(statistic).fold === "max"
      ? [span.high]
      : [span.high, span.low];
  const isEarlier = index >= 0 && !isAtCursor(run, index);
  return (
    <td
      class={isEarlier ? "earlier" : undefined}
      title={isEarlier ? `At step ${formatCount(run.steps[index])}` : undefined}
    >
      <span class="cell">
        <Sparkline run={run} statistic={statistic} lines={lines} index={index} />
        <span class="values">
          {lines.map((values, i) => (
            <span key={i}>{formatValue(statistic, values[index])}</span>
          ))}
        </span>
      </span>
    </td>
  );
}

function Subject({ entry }: { entry: Entry }) {
  const { block, label, layers, run, within } = entry;
  const kind = block ? plural(layers.length, "layer") : layerType(layers[0]);
  const verb = block ? (isUnfolded(block) ? "Fold" : "Unfold") : "Open";
  return (
    <th scope="row" style={{ "--depth": within.filter(({ isLarge }) => !isLarge).length }}>
      <button
        type="button"
        title={`${verb} ${label}`}
        aria-expanded={block && isUnfolded(block)}
        onClick={() => (block ? toggleBlock(block) : openLayer(layers[0]))}
      >
        {block ? (
          <Icon name={isUnfolded(block) ? "down" : "right"} size={16} />
        ) : (
          <Swatch color={layerColor(layers[0])} />
        )}
        <Name text={label} />
        {!isHeading(entry) && <SeverityMark layers={layers} run={run} />}
        {runs.value.length === 1 && <span class="detail">{kind}</span>}
      </button>
    </th>
  );
}
