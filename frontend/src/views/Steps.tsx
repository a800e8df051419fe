/** One run step by step: loss, norm and rate above, and each layer's gradient below. */

import { batch } from "@preact/signals";
import { Card } from "../chart/Card";
import { zoomTime } from "../chart/overTime";
import { asked, leadingWith } from "../data/checklist";
import type { Run } from "../data/run";
import { setTime } from "../data/time";
import { askedSteps, openMark, tracedRun, tracedRuns, visibleSteps } from "../data/trace";
import { bound, Choice, Select } from "../shell/controls";
import { Page } from "../shell/messages";
import { RunOptions } from "../shell/Name";
import { MarkIcon, markLabel } from "../shell/Track";
import { state } from "../state";
import { FindingText, findings } from "./Findings";
import { layerChart, normsNeeded, traceChart } from "./stepCharts";

const MOST_CHIPS = 8;

export function Steps() {
  const run = tracedRun.value;
  if (!run) {
    return (
      <Page title="These runs have no trace.">
        <p>Train with trace=True, the default, to record every step.</p>
      </Page>
    );
  }
  const steps = visibleSteps();
  const marks = run.info.marks.filter(({ step }) => steps[0] <= step && step <= steps[1]);
  const file = () => [run.name, `steps ${steps.join("-")}`];
  const explained = leadingWith(
    asked.value.filter(({ finding }) => finding.picture === "steps"),
    findings.value.filter(({ finding }) =>
      marks.some(({ kind, step }) => kind === finding.rule && step === finding.step),
    ),
  ).filter((item) => item.run === run);
  return (
    <>
      <Toolbar run={run} told={explained.map(({ finding }) => finding.evidence)} />
      {explained.length > 0 && (
        <section class="card findings" aria-label="Findings">
          {explained.map((item, i) => (
            <FindingText key={i} item={item} />
          ))}
        </section>
      )}
      <Card
        title="Every step"
        hint="Each step’s own loss, the norm of all its gradients, and its learning rate, the highest if there are several. Drag to zoom."
        needs={[run.trace(askedSteps())]}
        file={file}
        chart={() => traceChart(run, steps, marks)}
      />
      <Card
        title="Layers by step"
        hint="Each layer’s gradient norm, kept for the steps around a leap. Look for the row that changes first."
        controls={
          <Choice
            bare
            label="Layers’ norms"
            options={[
              ["relative", "÷ usual"],
              ["absolute", "Absolute"],
            ]}
            {...bound(state.norms)}
          />
        }
        needs={normsNeeded(run)}
        file={file}
        chart={() => layerChart(run, steps)}
      />
    </>
  );
}

/** `told` has the sentences of the findings below, which a leap need not repeat. */
function Toolbar({ run, told }: { run: Run; told: string[] }) {
  const { marks } = run.info;
  const [from, to] = state.zoom.value ?? [];
  const current = marks.findIndex(({ first, last }) => first === from && last === to);
  // One run's leap is not another's, whereas steps that the user chose may be meant for comparing.
  const turnTo = (name: string) =>
    batch(() => {
      if (marks[current]) setTime({ time: null, zoom: null });
      state.run.value = name;
    });
  return (
    <section class="toolbar" aria-label="Leaps">
      <div>
        <span>{tracedRuns.value.length > 1 ? "Run" : "Show"}</span>
        {tracedRuns.value.length > 1 && (
          <Select label="Run" onChange={turnTo} value={run.name}>
            <RunOptions
              names={tracedRuns.value.map(({ name }) => name)}
              chosen={run.name}
              width={170}
            />
          </Select>
        )}
        <button type="button" class="chip" aria-pressed={!to} onClick={() => zoomTime()}>
          Whole run
        </button>
        {marks.length > MOST_CHIPS ? (
          <Select
            label="Leap"
            value={String(current)}
            onChange={(i) => (marks[+i] ? openMark(run, marks[+i]) : zoomTime())}
          >
            <option value="-1">One of {marks.length} leaps…</option>
            {marks.map((mark, i) => (
              <option key={i} value={i}>
                {markLabel(mark)}
              </option>
            ))}
          </Select>
        ) : (
          marks.map((mark, i) => (
            <button
              key={i}
              type="button"
              class="chip"
              aria-pressed={i === current}
              title={mark.about}
              onClick={() => openMark(run, mark)}
            >
              <MarkIcon {...mark} />
              {markLabel(mark)}
            </button>
          ))
        )}
      </div>
      {marks[current] && !told.includes(marks[current].about) && <p>{marks[current].about}</p>}
    </section>
  );
}
