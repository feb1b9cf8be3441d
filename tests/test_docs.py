"""Every Python block of the manual runs as it stands, by itself, in an empty folder."""

import importlib
import inspect
import re
import runpy
import textwrap
from dataclasses import replace
from unittest import mock

import pytest
from support import DEVICE, ROOT

import specforce
from specforce.methods.catalogue import CATALOGUE
from specforce.models.families import PRESETS
from specforce.ops.attention.registry import KERNELS
from specforce.sampling.generate import Options

FENCED = re.compile(r"^( *)```(?:python|py)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TEXT_MODEL = "google-t5/t5-small"


def blocks():
    for page in PAGES:
        text = page.read_text("utf-8")
        for number, match in enumerate(FENCED.finditer(text), 1):
            lines_before = text.count("\n", 0, match.start(2))
            source = "\n" * lines_before + textwrap.dedent(match[2])  # so that a traceback shows the page's lines
            yield pytest.param(page, source, id=f"{page.name}-{number}")


def downloads_a_preset(source):
    code = re.sub(r"#.*", "", source)
    published = [name for name, preset in PRESETS.items() if preset.repo]
    return any(f'"{name}"' in code for name in [*published, "tiny"])


def need_text_model():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)
        transformers.AutoModelForSeq2SeqLM.from_pretrained(TEXT_MODEL)
    except OSError:
        pytest.skip(f"needs {TEXT_MODEL} from Hugging Face")


def test_no_block_is_missed():
    openings = sum(page.read_text("utf-8").lower().count("```py") for page in PAGES)
    assert len(list(blocks())) == openings > 0


@pytest.mark.parametrize("page, source", list(blocks()))
def test_a_block_runs(page, source, request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if TEXT_MODEL in source:
        need_text_model()
    if downloads_a_preset(source):
        request.getfixturevalue("hub")
        for name, preset in PRESETS.items():  # the stand-ins make noise at any size
            if preset.repo:
                monkeypatch.setitem(PRESETS, name, replace(preset, size=(4, 6)))
    if DEVICE == "cpu":
        if re.search(r'torch\.cuda|graphs=True|backend="(cuda|cudnn)"', source):
            pytest.skip("needs a CUDA device")
        source = re.sub(r'"cuda(:0)?"', '"cpu"', source).replace(".cuda()", ".cpu()")
    with mock.patch.dict(CATALOGUE), mock.patch.dict(KERNELS):  # a block may register something
        exec(compile(source, page, "exec"), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    for promised in re.findall(r"# prints (.*)", source):
        assert re.search(rf"(^| ){re.escape(promised)}$", printed, re.MULTILINE), printed


def test_the_generated_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert made["PAGE"].read_text("utf-8") == made["page"](), "run python docs/make_reference.py"
    listed = set(re.findall(r"`specforce\.([a-z.]+)`", (ROOT / "docs" / "api.md").read_text("utf-8")))
    assert listed <= set(made["MODULES"])


@pytest.mark.parametrize("name", [name for name in specforce.ops.__all__ if name.islower()])
def test_each_op_has_a_heading_with_its_real_signature(name):
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "ops").glob("*.md"))
    (shown,) = re.findall(rf"^## `{name}`\n\n`{name}(\(.*\))`$", pages, re.MULTILINE)
    documented = inspect.signature(eval(f"lambda {shown[1:-1]}: None")).parameters.values()
    real = inspect.signature(getattr(specforce.ops, name)).parameters.values()
    assert list(documented) == [parameter.replace(annotation=parameter.empty) for parameter in real]


def test_help_and_the_overview_have_every_keyword_of_generate():
    overview = (ROOT / "docs" / "api.md").read_text("utf-8").partition("| Argument |")[2].partition("\n\n")[0]
    keywords = {"prompt_embeds", *Options.__annotations__}
    assert set(re.findall(r"^\| `(\w+)`", overview, re.MULTILINE)) == keywords
    assert set(inspect.signature(specforce.generate).parameters) == {"model", *keywords}
    assert set(re.findall(r"^(\w+): ", inspect.getdoc(specforce.generate), re.MULTILINE)) == keywords


def test_the_readme_leads_to_every_page():
    linked = "".join(page.read_text("utf-8") for page in (ROOT / "README.md", ROOT / "docs" / "kernels.md"))
    assert [page.name for page in PAGES[1:] if f"/{page.name})" not in linked] == []


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    for path in (ROOT / "specforce").glob("*/__init__.py"):
        if path.parent.name != "triton_kernels":
            module = importlib.import_module(f"specforce.{path.parent.name}")
            assert [name for name in getattr(module, "__all__", ()) if not re.search(rf"`{name}\b", reference)] == []
    assert [name for name in specforce.__all__ if not re.search(rf"`(specforce\.)?{name}\b", reference)] == []


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
