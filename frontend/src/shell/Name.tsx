/** Names that give way where space is short, but never where they differ. */

import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { abbreviated } from "../abbreviate";
import { type Piece, piecesOf } from "../data/names";
import { chosenNames } from "../data/runs";
import { textWidth } from "../format";

/** A layer's name loses first what it shares with the others, and never a block's number. */
export function Name({ text }: { text: string }) {
  const pieces: Piece[] = [];
  for (const piece of piecesOf(text)) {
    const before = pieces.at(-1);
    if (before?.role === piece.role) before.text += piece.text;
    else pieces.push(piece);
  }
  return (
    // A screen reader would otherwise hear a space between the pieces.
    // biome-ignore lint/a11y/useSemanticElements: a fieldset cannot stand inside a button.
    <span class="name pieces" role="group" aria-label={text}>
      {pieces.map(({ text, role }, i) => (
        <span key={i} class={role === "last" ? "tail" : role}>
          <bdi>{text}</bdi>
        </span>
      ))}
    </span>
  );
}

/** A run's name in so many pixels of a chart's font, told apart from the ticked runs or `among`. */
export const runLabel = (name: string, width = 220, among = chosenNames.value) =>
  abbreviated(name, among, (text) => textWidth(text) <= width);

/** Takes the space of the whole name if it can, and is abbreviated to the space that it gets. */
export function RunName({ name, among }: { name: string; among?: string[] }) {
  const ref = useRef<HTMLSpanElement>(null);
  const [share, setShare] = useState(1);
  useLayoutEffect(() => {
    const box = ref.current as HTMLElement;
    const observer = new ResizeObserver(() => setShare(box.clientWidth / box.scrollWidth));
    observer.observe(box);
    return () => observer.disconnect();
  }, [name]);
  return (
    <span ref={ref} class="name fitted" title={name}>
      <span>{share < 1 ? runLabel(name, 0.97 * share * textWidth(name), among) : name}</span>
    </span>
  );
}

/** The list has room for whole names. The closed box, which shows the chosen one, has not. */
export function RunOptions(props: { names: string[]; chosen: string; width: number }) {
  const { names, chosen, width } = props;
  return names.map((name) => (
    <option key={name} value={name}>
      {name === chosen ? runLabel(name, width, names) : name}
    </option>
  ));
}
