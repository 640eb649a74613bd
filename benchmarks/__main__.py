"""Run the benchmark. With the default options, save the rows and update docs/benchmarks.md."""

import argparse
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

import pandas as pd

from autorep.experiments import METHODS
from autorep.experiments.metrics import COST_BY_RATIO
from autorep.experiments.single_run import BASELINES
from autorep.experiments.versions import get_versions
from benchmarks import tables
from benchmarks.efficiency import VIP, Settings, run_efficiency_benchmark
from benchmarks.models import MODELS
from benchmarks.scale import run_scale_checks

ROOT_DIRECTORY = Path(__file__).parents[1]
RESULTS_DIRECTORY = ROOT_DIRECTORY / "benchmarks" / "results"
PAGE_PATH = ROOT_DIRECTORY / "docs" / "benchmarks.md"
MODEL_SETS = {
    "all": list(MODELS),
    "classic": list(tables.CLASSIC_MODELS),
    "tuning": [name for name, case in MODELS.items() if not case.is_held_out],
    "held-out": [name for name, case in MODELS.items() if case.is_held_out],
    "small": [name for name, case in MODELS.items() if not case.is_large],
}
# If only these options are set, the benchmark is complete, and its rows are saved by default.
_FULL_RUN_OPTIONS = {"command", "vip", "retry", "store", "save"}
_SCALE_OPTIONS = {"minutes", "shrink"}


def main(arguments: list[str] | None = None) -> None:
    parser = _create_parser()
    options = parser.parse_args(arguments)
    if options.command == "tables":
        tables.replace_sections(PAGE_PATH, format_stored_sections())
        return
    changed_options = {
        name for name, value in vars(options).items() if value != parser.get_default(name)
    }
    if options.command == "scale":
        invalid_options = changed_options - _SCALE_OPTIONS - {"command", "save"}
    else:
        invalid_options = changed_options & _SCALE_OPTIONS
    if invalid_options:
        flag = f"--{min(invalid_options).replace('_', '-')}"
        parser.error(f"{flag} is not an option of `{options.command}`")
    if not 0 <= options.timed_seeds <= options.seeds:
        parser.error(
            f"--timed-seeds must be between 0 and --seeds={options.seeds}, "
            f"not {options.timed_seeds}"
        )

    if options.command == "scale":
        table_name = "scale"
        rows = run_scale_checks(options.minutes, options.shrink)
        print(tables.format_scale_table(rows), tables.format_gradient_table(rows), sep="\n\n")
    else:
        table_name = "efficiency"
        rows = _run_selected_models(options)
        for title, table in reversed(tables.format_efficiency_tables(rows).items()):
            print(f"\n## {title}\n\n{table}")
        for row in rows.query("status in ('failed', 'lost')").itertuples():
            print(f"{row.model}, {row.form}, {row.method}, seed {row.seed}: {row.error}")
    if options.save or changed_options <= _FULL_RUN_OPTIONS:
        _save_rows(table_name, rows, _format_provenance(arguments))
        tables.replace_sections(PAGE_PATH, format_stored_sections())


def format_stored_sections() -> dict[str, str]:
    """Return the generated sections of the page by name, from the stored rows."""
    sections = {"models": tables.format_models_table()}
    if (path := RESULTS_DIRECTORY / "efficiency.csv").exists():
        sections |= tables.format_efficiency_tables(pd.read_csv(path))
    if (path := RESULTS_DIRECTORY / "scale.csv").exists():
        sections["scale"] = tables.format_scale_table(pd.read_csv(path))
        sections["gradient"] = tables.format_gradient_table(pd.read_csv(path))
    for path in RESULTS_DIRECTORY.glob("*.txt"):
        sections[f"{path.stem}-machine"] = path.read_text(encoding="utf-8").strip()
    return sections


def _save_rows(table_name: str, rows: pd.DataFrame, provenance: str) -> None:
    """Write ``rows`` and ``provenance``, and keep the stored rows of other models and methods."""
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    table_path = RESULTS_DIRECTORY / f"{table_name}.csv"
    provenance_path = RESULTS_DIRECTORY / f"{table_name}.txt"
    if "model" in rows and table_path.exists():
        stored_rows = pd.read_csv(table_path)
        matches_model = stored_rows["model"].isin(rows["model"])
        matches_method = stored_rows["method"].isin(rows["method"])
        if len(retained_rows := stored_rows[~(matches_model & matches_method)]):
            models = "all models" if matches_model.all() else ", ".join(rows["model"].unique())
            scope = f"Except {' and '.join(rows['method'].unique())} on {models}. "
            paragraphs = provenance_path.read_text(encoding="utf-8").strip().split("\n\n")
            paragraphs = [paragraph for paragraph in paragraphs if not paragraph.startswith(scope)]
            provenance = "\n\n".join([*paragraphs, scope + provenance])
            rows = pd.concat([retained_rows, rows])
    rows = rows.drop(columns=list(COST_BY_RATIO), errors="ignore")  # see `add_ess_columns`
    rows.to_csv(table_path, index=False, float_format="%.7g")
    provenance_path.write_text(provenance, encoding="utf-8")


def _run_selected_models(options: argparse.Namespace) -> pd.DataFrame:
    selected_names = {name for key in options.models for name in MODEL_SETS.get(key, [key])}
    # pm.sample runs first, so that compilation does not count toward the low-rank timeout.
    methods = [method for method in (*BASELINES, *METHODS) if method in options.methods]
    return run_efficiency_benchmark(
        [name for name in MODELS if name in selected_names],
        [*dict.fromkeys(methods), *[VIP] * bool(options.vip)],
        Settings(**{field.name: getattr(options, field.name) for field in fields(Settings)}),
    )


def _format_provenance(arguments: list[str] | None) -> str:
    arguments = sys.argv[1:] if arguments is None else arguments
    command = " ".join("PATH" if os.sep in each else each for each in ["-m benchmarks", *arguments])
    processor = platform.processor() or platform.machine()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(": ")[2] if names else processor
    software = ", ".join(f"{name} {version}" for name, version in get_versions().items())
    machine = f"{os.process_cpu_count()} cores of {processor}, {platform.system()}"
    return f"Measured by `python {command}` on {machine}.\nSoftware: {software}.\n"


def _create_positive_parser(number_type: type[int | float]) -> Callable[[str], float]:
    def parse_positive(text: str) -> float:
        if not (value := number_type(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return value

    parse_positive.__name__ = number_type.__name__  # argparse prints it for an invalid value
    return parse_positive


def _create_parser() -> argparse.ArgumentParser:
    positive_int = _create_positive_parser(int)
    positive_float = _create_positive_parser(float)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("command", nargs="?", default="run", choices=["run", "scale", "tables"])
    add("--save", action="store_true", help="save the rows even with non-default options")

    add = parser.add_argument_group("run: autorep versus the baselines").add_argument
    add(
        "--models",
        nargs="+",
        default=["all"],
        choices=[*MODEL_SETS, *MODELS],
        metavar="M",
        help=f"model names, or the sets {', '.join(MODEL_SETS)}",
    )
    add("--methods", nargs="+", default=["auto", *BASELINES], choices=METHODS, metavar="M")
    add("--seeds", type=positive_int, default=3, help="number of seeds")
    add("--timed-seeds", type=int, default=1, help="number of seeds that are repeated for timing")
    add("--draws", type=positive_int, default=1000, help="draws in each of 4 chains")
    add("--time-limit", type=positive_float, default=30, help="low-rank timeout, in seconds")
    add("--vip", metavar="PYTHON", help="an interpreter with pymc-extras, to add the VIP baseline")
    default_store = ROOT_DIRECTORY / "build" / "benchmark-runs"
    add("--store", type=Path, default=default_store, help="directory of completed runs")
    add("--retry", action="store_true", help="repeat stored runs that failed or timed out")

    add = parser.add_argument_group("scale: startup time and scaling").add_argument
    add("--minutes", type=positive_float, default=10, help="timeout for all checks together")
    add("--shrink", type=positive_float, default=1, help="divisor of every problem size")
    return parser


if __name__ == "__main__":
    main()
