/** Shortens a run's name to the words that tell it from the other runs. */

/** A separator and the word after it. A number such as 1e-3 stays whole, and a long word is split. */
const WORD = /[/_,= -]?(?:[^/_,= -](?:(?<=\de)-(?=\d)|[^/_,= -]){0,11})?/gu;

const wordsOf = (name: string) => name.match(WORD)?.filter(Boolean) ?? [];

const split = new WeakMap<string[], string[][]>();

/** The indices of a name's words, those that matter most first. */
function ranked(words: string[], among: string[]): { telling: number[]; rest: number[] } {
  if (!split.has(among)) split.set(among, among.map(wordsOf));
  const others = split.get(among) as string[][];
  const partings = new Set(others.map((other) => words.findIndex((word, i) => word !== other[i])));
  const telling = [...partings].filter((i) => i >= 0).sort((a, b) => b - a);
  const sharers = words.map((word) => others.filter((other) => other.includes(word)).length);
  const distance = (i: number) => Math.min(...telling.map((j) => Math.abs(i - j)), words.length);
  const rarestFirst = [...words.keys()].sort(
    (a, b) => sharers[a] - sharers[b] || distance(a) - distance(b),
  );
  const withKey = (i: number) => (i && words[i].startsWith("=") ? [i, i - 1] : [i]);
  return { telling, rest: [...telling, ...rarestFirst].flatMap(withKey) };
}

/** Keeps the words at which `name` parts from each of `among`, and then as many others as fit. */
export function abbreviated(name: string, among: string[], fits: (text: string) => boolean) {
  if (fits(name)) return name;
  const words = wordsOf(name);
  const { telling, rest } = ranked(words, among);
  const kept = new Set<number>();
  const text = () =>
    words.map((word, i) => (kept.has(i) ? word : !i || kept.has(i - 1) ? "…" : "")).join("");
  for (const i of new Set([...telling, ...rest])) {
    kept.add(i);
    if (kept.size === 1 || fits(text())) continue;
    kept.delete(i);
    if (!telling.includes(i)) break;
  }
  return text();
}
