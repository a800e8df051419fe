/** Every run in one table: its verdict, its loss and metrics, and the settings that differ. */

import { batch } from "@preact/signals";
import { max, min } from "d3-array";
import { useEffect } from "preact/hooks";
import { Download } from "../chart/Card";
import { downloadCsv } from "../chart/download";
import { LossOutline, outlineScale } from "../chart/LossOutline";
import { chosenNames, reloads, runColor, runNames, setBaseline, tickRuns } from "../data/runs";
import {
  type Entry,
  entries,
  formatSetting,
  loadSummaries,
  metrics,
  runMatcher,
  settings,
} from "../data/sweep";
import { formatCount, formatNumber, plural } from "../format";
import { bound, Choice, Filter } from "../shell/controls";
import { Icon } from "../shell/Icon";
import { RunName } from "../shell/Name";
import { paged } from "../shell/Pager";
import { SortHeading } from "../shell/SortHeading";
import { sortedBy } from "../sorting";
import { showWholeRun, state } from "../state";

const PAGE = 50;

const metricOf = ({ summary }: Entry, name: string) =>
  summary?.metrics.find((m) => m.name === name);

/** A column is named as "verdict", "steps", "metric:NAME" or "setting:NAME". */
function keyOf(entry: Entry, column: string) {
  const [, kind, name] = column.match(/^([^:]*):?(.*)$/s) as string[];
  if (kind === "metric") return metricOf(entry, name)?.[state.metrics.value];
  if (kind === "setting") return entry.settings.get(name);
  return kind === "verdict"
    ? entry.verdict?.rank
    : kind === "steps"
      ? entry.summary?.step
      : entry.name;
}

function shownEntries(): Entry[] {
  const passing = entries.value.filter(runMatcher(state.runFilter.value));
  return sortedBy(
    passing,
    (entry) => keyOf(entry, state.runSort.value),
    state.runsDescending.value,
  );
}

function save() {
  const { varied } = settings.value;
  const names = metrics.value.map(({ name }) => name);
  downloadCsv(
    ["runs"],
    [
      [
        "run",
        "verdict",
        "where",
        "steps",
        ...names.flatMap((name) => [name, `best ${name}`]),
        ...varied,
      ],
      ...shownEntries().map((entry) => [
        entry.name,
        entry.verdict?.text ?? "",
        entry.verdict?.detail ?? "",
        entry.summary?.step ?? NaN,
        ...names.flatMap((name) => [
          metricOf(entry, name)?.final ?? NaN,
          metricOf(entry, name)?.best ?? NaN,
        ]),
        ...varied.map((name) => entry.settings.get(name) ?? ""),
      ]),
    ],
  );
}

function openRun(name: string) {
  batch(() => {
    showWholeRun();
    state.filter.value = "";
    state.layer.value = "";
    state.runs.value = [name];
    state.view.value = "overview";
  });
}

function Tally() {
  const count = (rank?: number) =>
    entries.value.filter(({ verdict }) => verdict?.rank === rank).length;
  const counts = ["with errors", "with warnings", "not fully checked", "without findings"]
    .map((words, rank) => count(rank) > 0 && `${count(rank)} ${words}`)
    .filter(Boolean);
  return (
    <h2>
      {plural(entries.value.length, "run")} <small>{counts.join(" · ")}</small>
    </h2>
  );
}

export function Runs() {
  useEffect(() => {
    const loading = new AbortController();
    loadSummaries(loading.signal);
    return () => loading.abort();
  }, [reloads.value]);
  const shown = shownEntries();
  const names = shown.map(({ name }) => name);
  const ticked = names.filter((name) => chosenNames.value.includes(name)).length;
  const { varied, shared } = settings.value;
  const sorting = { sort: state.runSort, descending: state.runsDescending };
  const [page, pager] = paged(shown, PAGE, "the table of runs", state.runPage);
  const scale = outlineScale(entries.value.flatMap(({ summary }) => summary?.loss ?? []));
  const leaders = metrics.value.map(({ own, goal }) => {
    const values = own.map((metric) => metric[state.metrics.value] ?? NaN);
    return goal && own.length > 1 ? (goal === "min" ? min : max)(values) : undefined;
  });
  return (
    <section class="card sweep" aria-label="Table of runs">
      <header>
        <Tally />
        {entries.value.some(({ verdict }) => !verdict) && (
          <span class="spinner" role="status" aria-label="Reading runs" />
        )}
        <div class="card-actions">
          <Filter label="Filter by name, verdict or setting" {...bound(state.runFilter)} />
          <Choice
            bare
            label="Metrics"
            options={[
              ["final", "Final"],
              ["best", "Best"],
            ]}
            {...bound(state.metrics)}
          />
          <Download format="CSV" of="the table of runs" save={save} />
        </div>
      </header>
      <p class="hint">
        Click a run to open it, or tick several for the other views. The flag makes a run the
        baseline. The leader in each metric is highlighted.
        {shared.length > 0 &&
          ` All runs share: ${shared.map(([name, value]) => `${name}=${formatSetting(name, value)}`).join(", ")}.`}
      </p>
      <div class="table">
        <table>
          <thead>
            <tr>
              <th scope="col" class="tick">
                <input
                  type="checkbox"
                  aria-label="Tick the runs shown"
                  checked={ticked > 0 && ticked === names.length}
                  indeterminate={ticked > 0 && ticked < names.length}
                  onChange={() => tickRuns(names, ticked < names.length)}
                />
              </th>
              <SortHeading column="" label="Run" class="subject" {...sorting} />
              <SortHeading
                column="verdict"
                label="Verdict"
                about="The gravest first"
                {...sorting}
              />
              <th scope="col" title="On one scale for all runs">
                Loss
              </th>
              {metrics.value.map(({ name, goal }) => (
                <SortHeading
                  key={name}
                  column={`metric:${name}`}
                  label={name}
                  class="count"
                  largestFirst={goal === "max"}
                  {...sorting}
                />
              ))}
              {varied.map((name) => (
                <SortHeading
                  key={name}
                  column={`setting:${name}`}
                  label={name}
                  class="count"
                  {...sorting}
                />
              ))}
              <SortHeading column="steps" label="Steps" class="count" {...sorting} />
            </tr>
          </thead>
          <tbody>
            {page.map((entry) => (
              <tr key={entry.name}>
                <td class="tick">
                  <input
                    type="checkbox"
                    aria-label={`Tick ${entry.name}`}
                    style={{ "--tick": runColor(entry.name) }}
                    checked={chosenNames.value.includes(entry.name)}
                    onChange={(event) => tickRuns([entry.name], event.currentTarget.checked)}
                  />
                </td>
                <Subject name={entry.name} />
                <Verdict entry={entry} />
                <td>
                  {entry.summary && (
                    <LossOutline
                      {...entry.summary.loss}
                      scale={scale}
                      color={runColor(entry.name)}
                    />
                  )}
                </td>
                {metrics.value.map(({ name }, i) => (
                  <Metric key={name} entry={entry} name={name} leader={leaders[i]} />
                ))}
                {varied.map((name) => (
                  <td key={name} class="count">
                    {formatSetting(name, entry.settings.get(name))}
                  </td>
                ))}
                <td class="count">{entry.summary && formatCount(entry.summary.step)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      {!shown.length && <p class="blank">No run matches the filter.</p>}
      {pager}
    </section>
  );
}

function Subject({ name }: { name: string }) {
  const isBaseline = name === state.baseline.value;
  return (
    <th scope="row" class="subject">
      <span class="cell">
        <button type="button" aria-label={`Open ${name}`} onClick={() => openRun(name)}>
          <RunName name={name} among={runNames.value} />
        </button>
        <button
          type="button"
          class="icon-button"
          aria-label={`Use ${name} as the baseline`}
          title="Use as the baseline"
          aria-pressed={isBaseline}
          onClick={() => setBaseline(isBaseline ? "" : name)}
        >
          <Icon name="flag" size={16} />
        </button>
      </span>
    </th>
  );
}

function Verdict({ entry: { verdict } }: { entry: Entry }) {
  return (
    <td class="verdict">
      {verdict ? (
        <span class="cell" title={verdict.detail}>
          <Icon name={verdict.icon} size={16} />
          <span class="values">
            <span>{verdict.text}</span>
            {verdict.detail && <small>{verdict.detail}</small>}
          </span>
        </span>
      ) : (
        <small>Reading…</small>
      )}
    </td>
  );
}

function Metric({ entry, name, leader }: { entry: Entry; name: string; leader?: number }) {
  const metric = metricOf(entry, name);
  if (!metric) return <td />;
  const chosen = state.metrics.value;
  const other = chosen === "final" ? "best" : "final";
  const text = (which: typeof chosen) =>
    which === "final" && metric.final === null ? "NaN/Inf" : formatNumber(metric[which] ?? NaN, 4);
  return (
    <td class={metric[chosen] === leader ? "count leader" : "count"}>
      <span class="values">
        <span>{text(chosen)}</span>
        {text(other) !== text(chosen) && (other === "final" || metric.best !== null) && (
          <small>
            {other} {text(other)}
          </small>
        )}
      </span>
    </td>
  );
}
