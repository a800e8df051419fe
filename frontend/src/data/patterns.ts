/** Glob patterns for layers, with the meaning that they have in `include=` (selection.py). */

/** A run of stars, a set of letters, or one letter. A set may begin with its own "]". */
const TOKEN = /\*+|\[(?:!\]?|\]|(?![!\]]))[^\]]*(?<!\[!)\]|./gsu;

/** What a token accepts, if it stands for one letter. */
function letterTest(token: string): (letter: string) => boolean {
  if (token === "?") return () => true;
  if (token.length < 3) return (letter) => letter === token;
  const isNegated = token[1] === "!";
  const ranges = [...token.slice(isNegated ? 2 : 1, -1).matchAll(/(.)(?:-(.))?/gsu)];
  return (letter) =>
    ranges.some(([, from, to = from]) => from <= letter && letter <= to) !== isNegated;
}

/** As Python's `fnmatchcase`. A regular expression with many stars could take minutes to fail. */
function glob(pattern: string): (name: string) => boolean {
  const tests = (pattern.match(TOKEN) ?? []).map((token) =>
    token[0] === "*" ? undefined : letterTest(token),
  );
  return (name) => {
    const letters = [...name];
    // On a mismatch, the latest star takes one more letter.
    let [token, letter, star, taken] = [0, 0, -1, 0];
    while (letter < letters.length) {
      if (token < tests.length && !tests[token]) [star, taken] = [token++, letter];
      else if (tests[token]?.(letters[letter])) [token, letter] = [token + 1, letter + 1];
      else if (star >= 0) [token, letter] = [star + 1, ++taken];
      else return false;
    }
    return tests.slice(token).every((test) => !test);
  };
}

const firstCall = (layer: string) => layer.replace(/(?<=.)#[^#]*$/s, "");

/** A layer's own name, those of the layers around it, and that of its first call. */
export function coveringNames(layer: string): string[] {
  const parts = layer.split("/");
  return [...parts.map((_, depth) => parts.slice(0, depth + 1).join("/")), firstCall(layer)];
}

/** Whether `include=pattern` records any of these tensors of a layer. */
export function includes(pattern: string): (layer: string, tensors: string[]) => boolean {
  const fits = glob(pattern);
  return (layer, tensors) =>
    [
      ...coveringNames(layer),
      ...tensors.flatMap((tensor) => [`${layer}/${tensor}`, `${firstCall(layer)}/${tensor}`]),
    ].some((name) => name === pattern || fits(name));
}
