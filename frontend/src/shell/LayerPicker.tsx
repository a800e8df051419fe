/** The list of layers. It ticks lines where a view draws lines, and leads to a layer elsewhere. */

import { Swatch } from "../chart/Legend";
import { folding, hasBlocks, isUnfolded, outline, type Row, toggleBlock } from "../data/blocks";
import { layerColor, layers } from "../data/layers";
import {
  filtered,
  focused,
  hasTicks,
  hoverProps,
  layerClass,
  openLayer,
  selected,
  tickLayers,
} from "../data/selection";
import { resetTicks, state } from "../state";
import { SeverityMark } from "../views/Findings";
import { bound, Filter, TextButton } from "./controls";
import { Icon } from "./Icon";
import { Name } from "./Name";

const ticking = () => ["information", "snr", "curves"].includes(state.view.value);

export function LayerPicker() {
  const total = layers.value.length;
  const count = (ticking() ? selected : filtered).value.length;
  return (
    <section class="layers" aria-label="Layers">
      <header>
        <h2>
          Layers <small>{count === total ? total : `${count} of ${total}`}</small>
        </h2>
        {ticking() && (
          <>
            {hasTicks.value && (
              <TextButton label="Select the default layers" onClick={() => resetTicks()}>
                Reset
              </TextButton>
            )}
            <TextButton label="Select all layers" onClick={() => tickLayers(filtered.value, true)}>
              All
            </TextButton>
            <TextButton label="Select no layer" onClick={() => tickLayers(filtered.value, false)}>
              None
            </TextButton>
          </>
        )}
      </header>
      <Filter label="Filter layers" syntax="glob, regex" {...bound(state.filter)} />
      {hasBlocks.value && (
        <label class="switch">
          Fold by block
          <button
            type="button"
            role="switch"
            aria-checked={folding.value}
            onClick={() => (state.fold.value = !folding.value)}
          />
        </label>
      )}
      <ul class="list">
        {outline.value.map((row) => (
          <Entry key={`${row.block?.name} ${row.layers[0].key}`} row={row} />
        ))}
        {!filtered.value.length && <li class="nothing">No layer matches the filter.</li>}
      </ul>
    </section>
  );
}

function Entry({ row }: { row: Row }) {
  const { block, label, layers: members, within } = row;
  const isOpen = !!block && isUnfolded(block);
  const color = layerColor(members[members.length >> 1]);
  const ticked = members.filter((layer) => selected.value.includes(layer)).length;
  const current = state.view.value === "layer" && !block && members[0] === focused.value;
  // Inside a block, its name need not be repeated.
  const parent = within.at(-1)?.name;
  const short =
    parent && label.startsWith(parent) ? label.slice(parent.length).replace(/^[/_]/, "") : "";
  const text = (
    <>
      <Name text={short || (label === parent ? "(its own output)" : label)} />
      {!isOpen && <SeverityMark layers={members} />}
      <span class="detail">{block ? members.length : members[0].kind}</span>
    </>
  );
  const tick = () => tickLayers(members, ticked < members.length);
  return (
    <li
      class={`entry ${isOpen ? "" : layerClass(members)}`}
      style={{ "--depth": within.length }}
      aria-current={current}
      title={label}
      {...hoverProps(members)}
    >
      {ticking() ? (
        <label>
          <input
            type="checkbox"
            aria-label={label}
            style={{ "--tick": color }}
            checked={ticked === members.length}
            indeterminate={ticked > 0 && ticked < members.length}
            onChange={tick}
          />
          {text}
        </label>
      ) : (
        <button
          type="button"
          aria-label={label}
          onClick={() => (block ? toggleBlock(block) : openLayer(members[0]))}
        >
          <Swatch color={color} />
          {text}
        </button>
      )}
      {block && (
        <button
          type="button"
          class="fold"
          aria-label={`Layers of ${label}`}
          aria-expanded={isUnfolded(block)}
          onClick={() => toggleBlock(block)}
        >
          <Icon name={isUnfolded(block) ? "down" : "right"} size={16} />
        </button>
      )}
    </li>
  );
}
