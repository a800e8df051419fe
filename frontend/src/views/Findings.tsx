/** What the diagnosis found, in plain words, each finding leading to its evidence. */

import { batch, computed, useSignal } from "@preact/signals";
import { placeholder } from "../chart/Card";
import { Swatch } from "../chart/Legend";
import type { Finding } from "../data/api";
import { ruleOf } from "../data/catalog";
import type { Located } from "../data/checklist";
import { type Layer, layerNamed } from "../data/layers";
import type { Run } from "../data/run";
import { runColor, runNotes, runs } from "../data/runs";
import { hoverProps, layerClass, openLayer } from "../data/selection";
import { moveCursorNear, moveCursorToStep, setTime } from "../data/time";
import { openMark } from "../data/trace";
import { formatCount, labelled, listed, plural } from "../format";
import { Icon } from "../shell/Icon";
import { resetTicks, state } from "../state";

const SHOWN_AT_FIRST = 3;

/** The place of the checklist in the Task view. */
export const CHECKLIST = "checklist";

/** Errors first. */
export const findings = computed<Located[]>(() =>
  runs.value
    .flatMap((run) =>
      (run.findings().data.value ?? []).map((finding) => ({
        finding,
        run,
        layer: layerNamed(run, finding.layer),
      })),
    )
    .sort((a, b) => a.finding.severity.localeCompare(b.finding.severity)),
);

function openPart(name: string) {
  batch(() => {
    state.part.value = name;
    state.view.value = "task";
  });
}

export function showEvidence({ finding, run, layer }: Located) {
  const { rule, picture, statistic } = finding;
  const mark = run.info.marks.find(({ step }) => step === finding.step);
  batch(() => {
    state.run.value = run.name;
    state.rule.value = rule;
    if (!["layer", "curves", "steps"].includes(picture)) return openPart(picture);
    if (picture === "steps" && mark) return openMark(run, mark);
    setTime({ zoom: null });
    moveCursorToStep(run, finding.step);
    if (picture === "layer" && layer) return openLayer(layer);
    if (picture === "steps" && run.info.traced) {
      state.view.value = "steps";
      return moveCursorNear(finding.step);
    }
    // An earlier choice of layers must not hide the evidence.
    resetTicks();
    state.filter.value = "";
    state.statistics.value = [...new Set([...ruleOf(finding).needs, statistic])];
    state.values.value = "absolute";
    state.separate.value = true;
    state.view.value = "curves";
  });
}

const findingsIn = (layers: Layer[], run?: Run) =>
  findings.value.filter((f) => f.layer && (!run || f.run === run) && layers.includes(f.layer));

/** That of the gravest finding in these layers. */
export const severityOf = (layers: Layer[], run: Run): Finding["severity"] | undefined =>
  findingsIn(layers, run)[0]?.finding.severity;

/** An icon beside the name of a layer, or a block, that has a finding. */
export function SeverityMark({ layers, run }: { layers: Layer[]; run?: Run }) {
  const own = findingsIn(layers, run);
  if (!own.length) return null;
  const label = [...new Set(own.map(({ finding }) => ruleOf(finding).title))].join(", ");
  return (
    <span class="severity" role="img" aria-label={label} title={label}>
      <Icon name={own[0].finding.severity} size={14} />
    </span>
  );
}

export function FindingText({ item, linked }: { item: Located; linked?: boolean }) {
  const { finding, run, layer, explained } = item;
  const group = layer && linked ? [layer] : [];
  return (
    <div class={`finding entry ${layerClass(group)}`} {...hoverProps(group)}>
      <span role="img" aria-label={finding.severity}>
        <Icon name={finding.severity} size={20} />
      </span>
      <div>
        <h3>
          {ruleOf(finding).title}
          {finding.layer && ` in ${labelled(finding.layer, finding.kind)}`}
          {finding.severity === "hint" && <small>hint</small>}
          <small>since step {formatCount(finding.step)}</small>
          {runs.value.length > 1 && (
            <small>
              <Swatch color={runColor(run.name)} /> {run.name}
            </small>
          )}
        </h3>
        {finding.source && !explained && (
          <p>
            <code class="source" title="The line to change">
              {finding.source}
            </code>
          </p>
        )}
        <p>{finding.evidence}</p>
        <p class="advice">{explained || finding.advice}</p>
      </div>
      {linked && finding.picture && (
        <button type="button" class="text-button accent" onClick={() => showEvidence(item)}>
          Show evidence
          <Icon name="right" size={14} />
        </button>
      )}
    </div>
  );
}

/** The rules that could not tell, by reason. A reason names its runs unless it holds for all. */
function Gaps({ of }: { of: Run[] }) {
  const gaps = new Map<string, string[]>();
  for (const run of of)
    for (const gap of run.info.not_checked) gaps.set(gap, [...(gaps.get(gap) ?? []), run.name]);
  return (
    <>
      {[...gaps].map(([gap, names]) => (
        <small key={gap} class="gap">
          {gap}
          {names.length < of.length && ` (${listed(names)})`}
        </small>
      ))}
    </>
  );
}

const hasGaps = (run: Run) => run.info.not_checked.length > 0;
const namesOf = (some: Run[]) => listed(some.map((run) => run.name));

/** The tick is only for runs on which every rule could run. */
function NoFindings({ clean, named }: { clean: Run[]; named: boolean }) {
  const isPartial = clean.some(hasGaps);
  return (
    <div class="clean">
      <Icon name={isPartial ? "info" : "ok"} size={20} />
      <span>
        <b>No findings{named && ` in ${namesOf(clean)}`}.</b>
        {isPartial ? " These rules were not checked:" : " Every rule was checked."}
        <Gaps of={clean} />
      </span>
    </div>
  );
}

/** Nothing is cleared in a run whose log has lost something. */
function Flaw({ run }: { run: Run }) {
  const isClean = !findings.value.some((item) => item.run === run);
  return (
    <div class="clean">
      <Icon name="warning" size={20} />
      <span>
        <b>
          The log{runs.value.length > 1 && ` of ${run.name}`} {run.info.flaw}.
        </b>
        {isClean && " Nothing was found in what could be read."} The part that is missing was not
        checked.
      </span>
    </div>
  );
}

/** A run with a finding may have other troubles that could not be looked for. */
function NotChecked({ partial }: { partial: Run[] }) {
  return (
    <div class="clean">
      <Icon name="info" size={20} />
      <span>
        These rules were not checked{runs.value.length > 1 && ` in ${namesOf(partial)}`}:
        <Gaps of={partial} />
      </span>
    </div>
  );
}

export function Findings() {
  const all = useSignal(false);
  const waiting = placeholder(runs.value.map((run) => run.findings()));
  const items = findings.value;
  const shown =
    all.value || items.length <= SHOWN_AT_FIRST + 1 ? items : items.slice(0, SHOWN_AT_FIRST);
  const flawed = runs.value.filter((run) => run.info.flaw);
  const whole = runs.value.filter((run) => !run.info.flaw);
  const clean = whole.filter((run) => !items.some((item) => item.run === run));
  const partial = whole.filter((run) => !clean.includes(run) && hasGaps(run));
  return (
    <section class="card findings" aria-label="Findings">
      {shown.map((item, i) => (
        <FindingText key={i} item={item} linked />
      ))}
      {shown !== items && (
        <button type="button" class="text-button accent more" onClick={() => (all.value = true)}>
          Show {plural(items.length - shown.length, "more finding")}
        </button>
      )}
      {!waiting && flawed.map((run) => <Flaw key={run.name} run={run} />)}
      {partial.length > 0 && <NotChecked partial={partial} />}
      {waiting ??
        (clean.length > 0 && <NoFindings clean={clean} named={clean.length < runs.value.length} />)}
      <button type="button" class="text-button accent more" onClick={() => openPart(CHECKLIST)}>
        Show the checklist, with hints
      </button>
      {runNotes().map((note) => (
        <p key={note} class="clean">
          <Icon name="info" size={20} />
          <span>{note}</span>
        </p>
      ))}
    </section>
  );
}
