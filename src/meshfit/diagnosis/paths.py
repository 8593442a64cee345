"""What the path that is to be diagnosed holds, and where a corrected cluster goes."""

from pathlib import Path

from meshfit.diagnosis.run import EVENTS, TIMINGS, Diagnosis
from meshfit.errors import MeshfitError


def trace_files(path: Path, output: Path | None) -> list[Path]:
    """None of them for a run's folder."""
    if any((path / name).is_file() for name in (TIMINGS, EVENTS, "job.json")):
        return []
    if output:
        raise MeshfitError(f"-o is for a run's folder, and {path} is not one. Drop it.")
    if not path.is_dir():
        return [path]
    if traces := sorted([*path.glob("*.json"), *path.glob("*.json.gz")]):
        return traces
    raise MeshfitError(
        f"{path} holds neither a run nor profiler traces. Give the --out of `meshfit train`."
    )


def cluster_path(folder: Path, found: Diagnosis, output: Path | None) -> Path | None:
    if output and not found.cluster:
        raise MeshfitError(f"{folder} has timed no step, so there is no cluster for -o. Drop it.")
    return output or (folder / "corrected-cluster.toml" if found.is_corrected else None)
