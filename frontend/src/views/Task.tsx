/** What the runs' data, losses and loops were seen to be, and what every rule has made of them. */

import { group } from "d3-array";
import type { ComponentChildren } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { Card, Cards, type Chart, placeholder } from "../chart/Card";
import { headingOf } from "../chart/overTime";
import { axesOf, TASK_COLUMNS, taskLegend, taskPanel, taskTable } from "../chart/taskChart";
import type { TaskPart } from "../data/api";
import { ruleOf } from "../data/catalog";
import { asked, checksOf, leadingWith, troublesOf } from "../data/checklist";
import type { Run } from "../data/run";
import { runs } from "../data/runs";
import { listed } from "../format";
import { Icon } from "../shell/Icon";
import { runLabel } from "../shell/Name";
import { state } from "../state";
import { Checklist } from "./Checklist";
import { CHECKLIST, FindingText, showEvidence } from "./Findings";

const MOST_SIDE_BY_SIDE = 3;

const partsOf = (run: Run) => run.task().data.value ?? [];

/** Each run's own version of a part. */
const versionsOf = ({ name }: TaskPart) =>
  runs.value.flatMap((run) =>
    partsOf(run).flatMap((part) => (part.name === name ? { run, part } : [])),
  );

const isDrawn = (part: TaskPart) => versionsOf(part).some((each) => each.part.charts.length);

/** A sentence names its runs unless it holds for all. */
function merged(sentencesOf: (run: Run) => string[]): string[] {
  const all = runs.value.flatMap((run) =>
    [...new Set(sentencesOf(run))].map((text) => ({ run, text })),
  );
  return [...group(all, ({ text }) => text)].map(([text, own]) =>
    own.length === runs.value.length ? text : `${listed(own.map(({ run }) => run.name))}: ${text}`,
  );
}

const notesOf = ({ name }: TaskPart) =>
  merged((run) => partsOf(run).find((part) => part.name === name)?.notes ?? []);

function goTo(element: Element | null) {
  if (!(element instanceof HTMLElement)) return;
  element.scrollIntoView({ block: "start" });
  element.focus({ preventScroll: true });
}

/** A mark belongs to one visit of the view. Back brings it again, from the URL. */
function unmark() {
  if (state.view.peek() !== "task") state.part.value = "";
}

export function Task() {
  const waiting = placeholder(runs.value.flatMap((run) => [run.task(), run.checklist()]));
  const ref = useRef<HTMLDivElement>(null);
  const place = (name: string) =>
    ref.current?.querySelector(`[data-place="${CSS.escape(name)}"]`) ?? null;
  const marked = state.part.value;
  useEffect(() => goTo(place(marked)), [marked, !waiting]);
  useEffect(() => unmark, []);
  if (waiting) return waiting;
  const sections = [...group(partsOf(runs.value[0]), ({ section }) => section)];
  const jumps = [...sections.map(([title]) => [title, title]), [CHECKLIST, "Checklist"]];
  return (
    <div ref={ref} class="task">
      <nav aria-label="Parts of the task">
        {jumps.map(([name, title]) => (
          <button key={name} type="button" class="chip" onClick={() => goTo(place(name))}>
            {title}
          </button>
        ))}
      </nav>
      {sections.map(([title, parts]) => (
        <Section key={title} name={title} title={title}>
          <Cards panels={Math.min(runs.value.length, MOST_SIDE_BY_SIDE)} width={320}>
            {parts.filter(isDrawn).map((part) => (
              <Picture key={part.name} part={part} />
            ))}
          </Cards>
          <NotDrawn parts={parts.filter((part) => !isDrawn(part))} />
        </Section>
      ))}
      <Section name={CHECKLIST} title="Checklist">
        {runs.value.map((run) => (
          <Checklist key={run.name} run={run} />
        ))}
      </Section>
    </div>
  );
}

function Section(props: { name: string; title: string; children: ComponentChildren }) {
  return (
    <div class="stack" data-place={props.name} tabIndex={-1}>
      <h2 class="section">{props.title}</h2>
      {props.children}
    </div>
  );
}

function NotDrawn({ parts }: { parts: TaskPart[] }) {
  if (!parts.length) return null;
  return (
    <ul class="not-drawn" aria-label="Not drawn">
      {[...group(parts, (part) => notesOf(part).join(" "))].map(([reason, alike]) => (
        <li key={reason}>
          <b>{alike.map(({ title }) => title).join(" · ")}:</b> {reason}
        </li>
      ))}
    </ul>
  );
}

/** Charts of one kind stand side by side, so that runs can be compared. */
function chartOf(part: TaskPart): Chart {
  const all = versionsOf(part).flatMap(({ run, part: { charts } }) =>
    charts.map((chart, i) => {
      const twins = charts
        .slice(0, i)
        .filter((c) => c.axis === chart.axis && c.mark === chart.mark);
      return { run, chart, kind: `${chart.mark} ${chart.axis} ${twins.length}` };
    }),
  );
  const panels = [...group(all, ({ kind }) => kind).values()].flatMap((alike) => {
    const axes = axesOf(alike.map(({ chart }) => chart));
    return alike.map(({ run, chart }, i) => ({
      ...taskPanel(chart, axes[i]),
      run: headingOf([run]),
    }));
  });
  return {
    panels,
    legend: taskLegend(all.map(({ chart }) => chart)),
    notes: notesOf(part),
    table: () => [
      ["run", ...TASK_COLUMNS],
      ...all.flatMap(({ run, chart }) => taskTable(chart).map((row) => [run.name, ...row])),
    ],
  };
}

function Picture({ part }: { part: TaskPart }) {
  const isMarked = state.part.value === part.name;
  const isHere = ({ finding }: { finding: { picture: string } }) => finding.picture === part.name;
  const troubles = leadingWith(asked.value, runs.value.flatMap(troublesOf)).filter(isHere);
  // Evidence stands alone, and of a flawed log the picture's own note tells.
  const isQuiet = (run: Run) => run.info.flaw || (isMarked && troubles.some((t) => t.run === run));
  const unchecked = merged((run) =>
    (isQuiet(run) ? [] : checksOf(run))
      .filter((check) => check.state === "not checked" && ruleOf(check).picture === part.name)
      .map((check) => `“${ruleOf(check).title}” was not checked. ${check.reason}`),
  );
  return (
    <div class={isMarked ? "part evidence marked" : "part"} data-place={part.name} tabIndex={-1}>
      {isMarked && troubles.map((item, i) => <FindingText key={i} item={item} />)}
      <Card title={part.title} hint={part.reading} needs={[]} chart={() => chartOf(part)}>
        {!isMarked && troubles.length > 0 && (
          <div class="extremes">
            {troubles.map((item, i) => (
              <button key={i} type="button" class="chip" onClick={() => showEvidence(item)}>
                <Icon name={item.finding.severity} size={14} />
                {ruleOf(item.finding).title}
                {runs.value.length > 1 && (
                  <small class="name">{runLabel(item.run.name, 160)}</small>
                )}
              </button>
            ))}
          </div>
        )}
        {unchecked.map((text) => (
          <p key={text} class="unchecked">
            <Icon name="unknown" size={14} />
            <span>{text}</span>
          </p>
        ))}
      </Card>
    </div>
  );
}
