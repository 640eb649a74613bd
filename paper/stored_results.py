"""Read the stored rows of the studies and of the benchmark."""

from pathlib import Path

import pandas as pd

PAPER_DIRECTORY = Path(__file__).parent
STUDIES_DIRECTORY = PAPER_DIRECTORY / "results"
BENCHMARK_DIRECTORY = PAPER_DIRECTORY.parent / "benchmarks" / "results"
# The name in the paper for each method label in the stored rows.
METHOD_TITLES = {
    "centered": "centered",
    "noncentered": "non-centered",
    "counts": "counts",
    "threshold": "threshold",
    "partial": "partial",
    "auto": "auto",
}


def load_tables(
    studies_directory: Path = STUDIES_DIRECTORY, benchmark_directory: Path = BENCHMARK_DIRECTORY
) -> dict[str, pd.DataFrame]:
    """Return each table by name, with three derived columns.

    ``ess`` is the smaller of bulk and tail ESS, ``efficiency`` that per 1,000 gradients, and
    ``divergence_rate`` the number of divergences per 1,000 draws.
    """
    paths = [
        *studies_directory.glob("*.csv"),
        benchmark_directory / "efficiency.csv",
        benchmark_directory / "scale.csv",
    ]
    tables = {path.stem: pd.read_csv(path) for path in paths}
    for rows in tables.values():
        rows["ess"] = rows.filter(["ess_bulk", "ess_tail"]).min(axis=1)
        rows["efficiency"] = 1000 * rows["ess"] / rows["gradients"]
        rows["divergence_rate"] = 1000 * rows["divergences"] / rows["draws"]
    return tables | {"published": pd.read_csv(PAPER_DIRECTORY / "published.csv", comment="#")}
