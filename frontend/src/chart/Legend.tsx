import { range } from "d3-array";
import { type Layer, layerColor, layerLabel, layers } from "../data/layers";
import { shortName } from "../data/names";
import { runs } from "../data/runs";
import { hoverProps, layerClass, openLayer } from "../data/selection";
import { plural, shortened } from "../format";
import { type Ramp, theme } from "../theme";

const MOST_NAMED_LAYERS = 16;

/** A dot; with `dash`, a piece of line; with `shape`, that marker; with `area`, a patch. */
export interface Sample {
  color: string;
  dash?: string;
  shape?: string;
  hollow?: boolean;
  area?: number;
}

export type LegendItem =
  | (Sample & { label: string; layer?: Layer })
  | { label: string; ramp: Ramp; from: string; to: string };

export function Swatch({ color, dash, shape, hollow, area }: Sample) {
  const width = dash !== undefined ? 22 : area ? 14 : 10;
  return (
    <svg class="swatch" width={width} height="10" aria-hidden="true">
      {area && <rect width={width} height="10" fill={color} fill-opacity={area} />}
      {dash !== undefined && (
        <path d="M0 5H22" stroke={color} stroke-width="2" stroke-dasharray={dash} />
      )}
      {shape && (
        <path
          d={shape}
          transform={`translate(${width / 2} 5)`}
          fill={hollow ? "none" : color}
          stroke={hollow ? color : "none"}
          stroke-width="1.5"
        />
      )}
      {dash === undefined && !shape && !area && <circle cx="5" cy="5" r="5" fill={color} />}
    </svg>
  );
}

/** Each layer by name, or the scale of depth where they are too many to list. */
export function layerLegend(shown: Layer[], mostNamed = MOST_NAMED_LAYERS): LegendItem[] {
  if (shown.length > mostNamed) {
    const ends = [layers.value[0].name, layers.value.at(-1)?.name ?? ""];
    const [from, to] = runs.value.length === 1 ? ends : ["first", "last"];
    return [{ label: plural(shown.length, "layer"), ramp: theme.value.depth, from, to }];
  }
  return shown.map((layer) => ({ label: layerLabel(layer), color: layerColor(layer), layer }));
}

/** Layers and the rest are two lists, so that a line breaks between them first. */
export function Legend({ items }: { items: LegendItem[] }) {
  const lists = [
    items.filter((item) => "layer" in item),
    items.filter((item) => !("layer" in item)),
  ];
  return (
    <div class="legend">
      {lists
        .filter((list) => list.length)
        .map((list, key) => (
          <ul key={key} aria-label="Legend">
            {list.map((item, i) => (
              <li key={i}>
                <Item item={item} />
              </li>
            ))}
          </ul>
        ))}
    </div>
  );
}

function Item({ item }: { item: LegendItem }) {
  if ("ramp" in item) {
    return (
      <span class="legend-ramp">
        <b>{item.label}</b>
        <span>{shortName(item.from, 160)}</span>
        <svg width="128" height="10" aria-hidden="true" shape-rendering="crispEdges">
          {range(64).map((i) => (
            <rect key={i} x={2 * i} width="2" height="10" fill={item.ramp(i / 63)} />
          ))}
        </svg>
        <span>{shortName(item.to, 160)}</span>
      </span>
    );
  }
  const { layer, label } = item;
  const content = (
    <>
      <Swatch {...item} />
      <span>{(layer ? shortName : shortened)(label, 220)}</span>
    </>
  );
  if (!layer) return <span>{content}</span>;
  return (
    <button
      type="button"
      class={`entry ${layerClass([layer])}`}
      title={`Open ${label}`}
      onClick={() => openLayer(layer)}
      {...hoverProps([layer])}
    >
      {content}
    </button>
  );
}
