"""Typeset the paper from the stored results, as build/paper/paper.pdf."""

import json
import shutil
from pathlib import Path

import matplotlib as mpl
import typst

from paper.figures import STYLE, create_figures
from paper.findings import compute_findings
from paper.stored_results import (
    BENCHMARK_DIRECTORY,
    PAPER_DIRECTORY,
    STUDIES_DIRECTORY,
    load_tables,
)


def build_paper(
    output_directory: Path,
    studies_directory: Path = STUDIES_DIRECTORY,
    benchmark_directory: Path = BENCHMARK_DIRECTORY,
) -> tuple[Path, list[typst.TypstWarning]]:
    """Return the path of the PDF, and Typst's warnings."""
    output_directory.mkdir(parents=True, exist_ok=True)
    tables = load_tables(studies_directory, benchmark_directory)
    provenance_paths = {
        "software": studies_directory / "software.txt",
        "machine": benchmark_directory / "efficiency.txt",
    }
    findings = compute_findings(tables) | {
        name: path.read_text(encoding="utf-8").splitlines()[0]
        for name, path in provenance_paths.items()
    }
    findings_path = output_directory / "findings.json"
    findings_path.write_text(json.dumps(findings, indent=1), encoding="utf-8")
    with mpl.rc_context(STYLE):
        for name, figure in create_figures(tables).items():
            figure.savefig(output_directory / f"{name}.svg")
    for name in ("paper.typ", "references.bib"):
        shutil.copy(PAPER_DIRECTORY / name, output_directory)
    # Only Typst's embedded fonts are used, so that the output is the same on every machine.
    pdf, warnings = typst.compile_with_warnings(
        output_directory / "paper.typ", ignore_system_fonts=True
    )
    pdf_path = output_directory / "paper.pdf"
    pdf_path.write_bytes(pdf)
    return pdf_path, warnings


if __name__ == "__main__":
    pdf_path, warnings = build_paper(PAPER_DIRECTORY.parent / "build" / "paper")
    print(*warnings, pdf_path, sep="\n")
