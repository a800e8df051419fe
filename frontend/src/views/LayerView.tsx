/** Everything about one layer: its findings with their evidence, distributions and curves. */

import { Card, Cards, placeholder } from "../chart/Card";
import { Swatch } from "../chart/Legend";
import { lineChart } from "../chart/lineChart";
import { type Line, tablesOf } from "../chart/lines";
import { axisLabel, describe, layerStatistics } from "../data/catalog";
import { asked, type Located, leadingWith } from "../data/checklist";
import {
  curvesOf,
  type Layer,
  layerColor,
  layerLabel,
  layerType,
  mainCurve,
  tensorsOf,
} from "../data/layers";
import { runColor, runs } from "../data/runs";
import { filtered, focused, neighboursOf, openLayer, selected } from "../data/selection";
import { formatCount, formatNumber, listed } from "../format";
import { IconButton } from "../shell/controls";
import { Icon } from "../shell/Icon";
import { Page } from "../shell/messages";
import { state } from "../state";
import { DIAMOND, dash, shape, theme } from "../theme";
import { Distributions } from "./Distributions";
import { FindingText, findings } from "./Findings";

export function LayerView() {
  const layer = focused.value;
  if (!layer) {
    return (
      <Page title="These runs have no layers.">
        <p>Check the include= and exclude= patterns that training was given.</p>
      </Page>
    );
  }
  return (
    <>
      {state.layer.value && state.layer.value !== layer.key && (
        <p class="notice" role="status">
          <Icon name="warning" />
          <span>The ticked runs have no layer {state.layer.value}, so this is another.</span>
        </p>
      )}
      <Heading layer={layer} />
      {leadingWith(asked.value, findings.value)
        .filter((item) => item.layer === layer)
        .map((item, i) => (
          <Evidence key={i} item={item} layer={layer} />
        ))}
      <Distributions layer={layer} />
      <h2 class="section">Curves</h2>
      <LayerCurves layer={layer} />
    </>
  );
}

function Heading({ layer }: { layer: Layer }) {
  const [before, after] = neighboursOf(layer);
  const position = filtered.value.indexOf(layer) + 1;
  const descriptions = [...layer.names].map(([run, name]) => {
    const info = run.info.layers.find((other) => other.name === name);
    const shapes = tensorsOf(run, layer).map(({ name, shape, role, trainable }) => {
      const sizes =
        shape.map((size) => (size < 0 ? "?" : formatCount(size))).join(" × ") || "scalar";
      return `${name} ${sizes}${role === "weight" && !trainable ? " (not trained)" : ""}`;
    });
    return { run, text: [info && layerType(info), ...shapes].filter(Boolean).join(" · ") };
  });
  const alike = descriptions.every(({ text }) => text === descriptions[0].text);
  return (
    <header class="layer-heading">
      <div>
        <h1>
          <Swatch color={layerColor(layer)} />
          {layerLabel(layer)}
        </h1>
        {(alike ? descriptions.slice(0, 1) : descriptions).map(({ run, text }) => (
          <p key={run.name}>{alike ? text : `${run.name}: ${text}`}</p>
        ))}
      </div>
      <span>{position ? `${position} of ${filtered.value.length}` : "Outside the filter"}</span>
      <IconButton
        label="Previous layer"
        icon="left"
        disabled={!before}
        onClick={() => before && openLayer(before)}
      />
      <IconButton
        label="Next layer"
        icon="right"
        disabled={!after}
        onClick={() => after && openLayer(after)}
      />
    </header>
  );
}

/** The curve that a finding rests on, among those of the other layers. */
function Evidence({ item, layer }: { item: Located; layer: Layer }) {
  const { finding, run } = item;
  const { statistic } = finding;
  const resource = run.cited(finding);
  const cited = resource.data.value?.table && resource.data.value;
  const { label, about } = cited || describe(statistic);
  const chart = () => {
    const linesAt = (each: Layer, own?: string): Line[] => {
      const curves = cited
        ? cited.table?.get(each.names.get(run) ?? "")
        : curvesOf(run, each, statistic);
      const main = cited ? curves?.[0] : mainCurve(run, each, statistic);
      const curve = curves?.find(({ tensor }) => tensor.name === own) ?? main;
      const name = cited ? label : statistic;
      return curve
        ? [{ ...curve, run, layer: each, statistic: name, color: layerColor(each) }]
        : [];
    };
    const [line] = linesAt(layer, finding.tensor);
    if (!line) return "This statistic has no finite value to draw.";
    const others = selected.value
      .filter((other) => other !== layer)
      .flatMap((other) => linesAt(other));
    const since = run.steps.findIndex(
      (step, i) => step >= finding.step && Number.isFinite(line.values[i]),
    );
    const threshold = cited && {
      run,
      label: `Threshold ${formatNumber(cited.threshold)}`,
      values: run.steps.map(() => cited.threshold),
    };
    return lineChart({
      lines: [
        ...others.map((other) => ({ ...other, faint: true })),
        { ...line, marked: since < 0 ? undefined : since },
      ],
      label: axisLabel(line.statistic),
      scale: cited ? cited.scale : "auto",
      guides: threshold ? [threshold] : [],
      groups: [[run]],
      key: [{ label: "First seen", color: theme.value.muted, shape: shape(DIAMOND), hollow: true }],
    });
  };
  return (
    <div class="evidence">
      <FindingText item={item} linked={finding.picture !== "layer"} />
      {finding.picture === "layer" && (
        <Card
          title={`Evidence: ${label}`}
          hint={`${about} The faint lines are other layers.`}
          needs={[resource, run.table(statistic)]}
          file={() => [run.name]}
          chart={chart}
          height={220}
        />
      )}
    </div>
  );
}

function LayerCurves({ layer }: { layer: Layer }) {
  const waiting = placeholder(tablesOf(...layerStatistics.value));
  if (waiting) return waiting;
  const several = runs.value.length > 1;
  const tensors = [
    ...new Set(runs.value.flatMap((run) => tensorsOf(run, layer).map(({ name }) => name))),
  ];
  const all = layerStatistics.value
    .map((statistic) => {
      const curves = runs.value.flatMap((run) =>
        curvesOf(run, layer, statistic).map((curve) => ({ ...curve, run })),
      );
      const names = tensors.filter((name) => curves.some(({ tensor }) => tensor.name === name));
      const lines: Line[] = curves.map((curve) => ({
        ...curve,
        layer,
        statistic,
        color: several ? runColor(curve.run.name) : layerColor(layer),
        dash: dash(names.indexOf(curve.tensor.name)),
      }));
      const key = names.map((label, i) => ({
        label,
        color: several ? theme.value.muted : layerColor(layer),
        dash: dash(i),
      }));
      return { statistic, lines, key, flat: !lines.some(({ values }) => values.some(Boolean)) };
    })
    .filter(({ lines }) => lines.length);
  const zeros = all
    .filter(({ flat }) => flat)
    .map(({ statistic }) => describe(statistic).label.toLowerCase());
  return (
    <>
      <div class="multiples">
        <Cards panels={1} width={300}>
          {all
            .filter(({ flat }) => !flat)
            .map(({ statistic, lines, key }) => (
              <Card
                key={statistic}
                title={describe(statistic).label}
                hint={describe(statistic).about}
                needs={[]}
                chart={() =>
                  lineChart({
                    lines,
                    key,
                    label: axisLabel(statistic),
                    groups: [runs.value],
                    byRun: true,
                  })
                }
                height={170}
              />
            ))}
        </Cards>
      </div>
      {zeros.length > 0 && <p class="footnote">Zero throughout: {listed(zeros, Infinity)}.</p>}
    </>
  );
}
