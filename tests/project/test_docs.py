"""The docs' snippets, links and examples work."""

import inspect
import os
import re

import pytest
from support import ROOT, needs, pip_install, run_python

import maskops

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS = {"migrating.md": ("xgrammar", "llguidance", "outlines_core"), "jax-mlx.md": ("jax",)}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=needs(*NEEDS.get(page.name, ())))
        for page in PAGES
        if snippets(page)
    ],
)
def test_snippets_run(page):
    assert run_python("\n".join([*snippets(page), "print('finished')"])).endswith("finished")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_gives_each_functions_signature():
    text = " ".join((ROOT / "docs/reference.md").read_text("utf-8").replace('"', "'").split())
    for function in filter(inspect.isfunction, (getattr(maskops, n) for n in maskops.__all__)):
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([given.replace(annotation=given.empty) for given in parameters])
        assert f"{function.__name__}{bare}" in text


def test_the_quickstart():
    assert "best:    3" in run_python(ROOT / "docs" / "examples" / "quickstart.py")


def test_the_plugin_page_builds_a_package_that_works_beside_a_broken_one(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    project.mkdir()
    page = (ROOT / "docs" / "plugins.md").read_text("utf-8")
    for name, text in re.findall(r'^```\w+ title="(.*?)"\n(.*?)^```', page, re.S | re.M):
        (project / name).write_text(text.replace("rowwise = ", 'broken = "nowhere:X"\nrowwise = '))
    pip_install(project, site)
    code = """
        import os, sys, numpy, pytest, maskops
        arrays = numpy.zeros(40, "f4"), numpy.array([-1, 0], "i4")
        assert maskops.explain(*arrays).backend.startswith("cpu-")
        assert "No module named 'nowhere'" in maskops.explain(*arrays).others["broken"]
        with pytest.raises(maskops.BackendError, match="nowhere"):
            maskops.apply_token_bitmask_inplace(*arrays, backend="broken")
        os.environ["MASKOPS_BACKEND"] = "rowwise"
        assert maskops.explain(*arrays).backend == "rowwise"
        maskops.apply_token_bitmask_inplace(*arrays)
        assert numpy.isinf(arrays[0]).sum() == 8
        del os.environ["MASKOPS_BACKEND"]
        sys.exit(pytest.main(["-q", "test_rowwise.py"]))
    """
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    assert " passed" in run_python(code, cwd=project, PYTHONPATH=path)


@needs("pytest_benchmark", "xgrammar")
def test_the_benchmark_suite_takes_a_recording(tmp_path):
    code = f"""
        import sys, numpy, pytest
        masks = numpy.array([[5, 0, -1]], "i4")
        numpy.savez("{tmp_path}/m.npz", masks=masks, steps=[0], vocab_size=96)
        only = "call-float32 and (auto or xgrammar-cpu or xgrammar-triton)"
        options = ["--masks={tmp_path}/m.npz", "--suite=call", "-k", only]
        sys.exit(pytest.main(["benchmarks", *options]))
    """
    assert "2 passed" in run_python(code)
