import { Findings } from "./Findings";
import { HeatMap } from "./HeatMap";
import { LayerTable } from "./LayerTable";

export function Overview() {
  return (
    <>
      <Findings />
      <HeatMap />
      <LayerTable />
    </>
  );
}
