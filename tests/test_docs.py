"""Every Python block of the manual runs as it stands, by itself, in an empty folder."""

import importlib
import re
import textwrap
from dataclasses import replace
from unittest import mock

import pytest
from support import DEVICE, ROOT

import specforce
from specforce.methods.catalogue import CATALOGUE
from specforce.models.families import PRESETS
from specforce.ops.attention.registry import KERNELS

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
def test_a_block_runs(page, source, request, tmp_path, monkeypatch):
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

    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
