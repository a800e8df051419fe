import { signal } from "@preact/signals";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Swatch } from "./Legend";

export interface TipRow {
  color?: string;
  dash?: string;
  label: string;
  value: string;
  strong?: boolean;
}

export interface Tip {
  title: string;
  rows: TipRow[];
  footer?: string;
}

export const tooltip = signal<(Tip & { x: number; y: number }) | undefined>(undefined);

const GAP = 16;

export function Tooltip() {
  const tip = tooltip.value;
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    if (!tip || !ref.current) return;
    const { offsetWidth: width, offsetHeight: height, style } = ref.current;
    const x = tip.x + GAP + width < innerWidth ? tip.x + GAP : Math.max(0, tip.x - GAP - width);
    const y = Math.max(0, Math.min(tip.y + GAP, innerHeight - height - 8));
    style.transform = `translate(${x}px, ${y}px)`;
  });
  if (!tip) return null;
  return (
    <div ref={ref} class="tooltip" role="tooltip">
      <b>{tip.title}</b>
      {tip.rows.map((row, i) => (
        <div key={i} class={row.strong ? "tooltip-row strong" : "tooltip-row"}>
          {row.color && <Swatch color={row.color} dash={row.dash} />}
          <span>{row.label}</span>
          <span>{row.value}</span>
        </div>
      ))}
      {tip.footer && <small>{tip.footer}</small>}
    </div>
  );
}
