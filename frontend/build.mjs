// Bundles src/ into one ES module, beside the licences of the libraries in it.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import * as esbuild from "esbuild";

const { outdir, watch } = parseArgs({
  options: {
    outdir: { type: "string", default: "../tb_layerstats/plugin/static" },
    watch: { type: "boolean", default: false },
  },
}).values;

const options = {
  entryPoints: ["src/index.tsx"],
  outdir,
  bundle: true,
  format: "esm",
  target: "es2022",
  loader: { ".css": "text" },
  minify: !watch,
  sourcemap: watch && "inline",
  metafile: true,
  logLevel: "info",
};

function licences(inputs) {
  const folders = Object.keys(inputs).map((path) =>
    path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/),
  );
  return [...new Set(folders.filter(Boolean).map((match) => match[0]))].sort().map((folder) => {
    const file = readdirSync(folder).find((name) => /^licen[sc]e/i.test(name));
    return `${folder.split("node_modules/").pop()}\n\n${readFileSync(join(folder, file), "utf8")}`;
  });
}

if (watch) {
  await (await esbuild.context(options)).watch();
} else {
  const [{ inputs }] = Object.values((await esbuild.build(options)).metafile.outputs);
  writeFileSync(join(outdir, "licenses.txt"), licences(inputs).join(`\n${"-".repeat(80)}\n`));
}
