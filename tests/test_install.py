"""The package as users install it."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.sweep)])
def test_both_commands_run_outside_the_checkout(zoo, tmp_path, route):
    project = tmp_path / "project"
    for package in ("diffattn", "diffattn_cli", "diffattn_settings"):
        shutil.copytree(ROOT / package, project / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if route == "wheel":
        run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project], tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            run(["git", "-C", project, *step], tmp_path)
        package = f"git+{project.as_uri()}"

    # It borrows the dependencies from this environment. A plain path entry does not bring the editable install.
    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(
        "\n".join(p for p in sys.path if p.startswith(sysconfig.get_path("purelib")))
    )
    programs, alone = tmp_path / "env/bin", {"PYTHONPATH": ""}
    run(
        [programs / "python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "-I", package],
        tmp_path,
        **alone,
    )
    shutil.rmtree(project)

    assert run([programs / "diffattn", "preset", "ddp"], tmp_path, **alone).startswith(str(site))
    assert "SOURCE" in run([programs / "convert-to-diff", "--help"], tmp_path, **alone).upper()
    if route == "wheel":  # from git, pip has built the same one. This command needs the files of all three stages.
        flags = ["--max-steps", 2, "--set", "held_out_examples=2", "--tasks", "perplexity", "--lengths", 64]
        printed = run([programs / "diffattn", "retrofit", zoo.smallest(), "run", *flags], tmp_path, **alone)
        assert "loss on held-out data" in printed and (tmp_path / "run/report/report.html").exists()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "diffattn_cli", "finetune", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported
