/** A chart with its title, a sentence on how to read it, a legend, and downloads. */

import type { ComponentChildren } from "preact";
import { useRef } from "preact/hooks";
import type { Resource } from "../data/run";
import { focused } from "../data/selection";
import { cursorLabel } from "../data/time";
import { Icon } from "../shell/Icon";
import { Failed, Loading } from "../shell/messages";
import { state } from "../state";
import { type Cell, downloadCsv, downloadSvg } from "./download";
import { Legend, type LegendItem } from "./Legend";
import { Panel, type PanelSpec } from "./Panel";

export interface Chart {
  panels: PanelSpec[];
  legend: LegendItem[];
  /** Of each panel, in pixels. */
  height?: number;
  /** The panels stand one above the other. */
  stacked?: boolean;
  notes?: string[];
  /** The first row is the header. */
  table(): Cell[][];
  zoomed?: boolean;
  /** It shows one time, and not all. */
  atCursor?: boolean;
}

interface Props {
  title: string;
  hint: string;
  needs: Resource<unknown>[];
  /** Called once `needs` have arrived. A text says why there is nothing to draw. */
  chart(): Chart | string;
  height?: number;
  controls?: ComponentChildren;
  /** What else belongs in the name of a download. */
  file?(): string[];
  /** They stand above the chart. */
  children?: ComponentChildren;
}

/** What stands in for content until its data is there; nothing once it is. */
export function placeholder(needs: Resource<unknown>[]) {
  const failed = needs.find((need) => need.error.value);
  if (failed) return <Failed reason={failed.error.value} />;
  return needs.every((need) => need.data.value) ? undefined : <Loading />;
}

export function Card({
  title,
  hint,
  needs,
  chart: build,
  height = 260,
  controls,
  file,
  children,
}: Props) {
  const ref = useRef<HTMLElement>(null);
  const waiting = placeholder(needs);
  const result = waiting ? "" : build();
  const chart = typeof result === "string" ? undefined : result;
  const name = (showsCursor?: boolean) => [
    state.view.value === "layer" ? (focused.value?.name ?? "") : "",
    title,
    ...(file?.() ?? []),
    chart?.atCursor || showsCursor ? cursorLabel.value : "",
  ];
  return (
    <section ref={ref} class="card" aria-label={title}>
      <header>
        <h2>{title}</h2>
        {controls && <div class="card-controls">{controls}</div>}
        {chart && (
          <div class="card-actions">
            {chart.zoomed && (
              <button
                type="button"
                class="text-button accent"
                onClick={() => chart.panels[0].zoom?.()}
              >
                Reset zoom
              </button>
            )}
            <Download
              format="SVG"
              of={title}
              save={() => downloadSvg(name(state.time.value !== null), ref.current as HTMLElement)}
            />
            <Download format="CSV" of={title} save={() => downloadCsv(name(), chart.table())} />
          </div>
        )}
      </header>
      <p class="hint">{hint}</p>
      {chart ? (
        <>
          {children}
          <div class={chart.stacked ? "panels stacked" : "panels"}>
            {chart.panels.map((spec, i) => (
              <Panel
                key={`${spec.run?.name} ${i}`}
                spec={spec}
                label={title}
                isZoomed={chart.zoomed}
                height={spec.height ?? chart.height ?? height}
              />
            ))}
          </div>
          <footer>
            <Legend items={chart.legend} />
            {chart.notes?.map((note) => (
              <p key={note} class="note">
                {note}
              </p>
            ))}
          </footer>
        </>
      ) : (
        <div class="blank" style={{ minHeight: `${waiting ? height : 120}px` }}>
          {waiting ?? <p>{result as string}</p>}
        </div>
      )}
    </section>
  );
}

export function Download({ format, of, save }: { format: string; of: string; save(): void }) {
  return (
    <button
      type="button"
      class="text-button"
      aria-label={`Download ${of} as ${format}`}
      title={`Download as ${format}`}
      onClick={save}
    >
      <Icon name="download" size={14} />
      {format}
    </button>
  );
}

/** As many cards in a row as fit, where each holds `panels` panels of `width` pixels. */
export function Cards({
  panels,
  width = 440,
  children,
}: {
  panels: number;
  width?: number;
  children: ComponentChildren;
}) {
  return (
    <div class="cards" style={{ "--panels": panels, "--least-width": `${width}px` }}>
      {children}
    </div>
  );
}
