"""Run the paper's studies and store their rows in paper/results."""

import argparse
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from autorep.experiments import study
from autorep.experiments.metrics import METRICS
from autorep.experiments.versions import get_versions
from paper.studies import STUDIES

ROOT_DIRECTORY = Path(__file__).parents[1]
_STORED_METRICS = (
    "method_used",
    "draws",
    "divergences",
    "ess_bulk",
    "ess_tail",
    "rhat",
    "step_size",
    "gradients",
)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m paper.experiments", description=__doc__)
    add = parser.add_argument
    add("studies", nargs="*", choices=STUDIES, metavar="study", help=", ".join(STUDIES))
    add("--workers", type=int, default=os.process_cpu_count(), help="number of processes")
    add("--quick", action="store_true", help="a small version on Dask, into build/paper-quick")
    options = parser.parse_args(arguments)

    output_directory = ROOT_DIRECTORY / ("build/paper-quick" if options.quick else "paper/results")
    output_directory.mkdir(parents=True, exist_ok=True)
    create_executor = _create_dask_executor if options.quick else _create_process_pool
    with create_executor(options.workers) as executor:
        bound_study = partial(
            study,
            executor=executor,
            store=None if options.quick else ROOT_DIRECTORY / "build" / "paper-runs",
            cores=1,
            compute_convergence_checks=False,
        )
        for name in options.studies or STUDIES:
            rows = STUDIES[name](bound_study, options.quick)
            if (lost_rows := rows[rows["status"] == "lost"]).size:
                error = lost_rows["error"].iloc[0]
                raise SystemExit(f"Study {name!r} lost {len(lost_rows)} runs: {error}")
            rows = rows.drop(columns=[key for key in METRICS if key not in _STORED_METRICS])
            rows = rows.astype(dict.fromkeys(("draws", "divergences", "gradients"), "Int64"))
            rows.to_csv(output_directory / f"{name}.csv", index=False, float_format="%.4g")
            print(f"{name}: {len(rows)} runs, {(rows['status'] != 'ok').sum()} not ok", flush=True)
    software = ", ".join(f"{name} {version}" for name, version in get_versions().items())
    (output_directory / "software.txt").write_text(f"{software}\n", encoding="utf-8")


def _create_process_pool(worker_count: int) -> Executor:
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))


@contextmanager
def _create_dask_executor(worker_count: int) -> Iterator[Executor]:
    from distributed import Client, LocalCluster

    # One thread per worker, because the calibration's fault injection patches shared modules.
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client.get_executor()


if __name__ == "__main__":
    main()
