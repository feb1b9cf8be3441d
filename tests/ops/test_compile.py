"""The real launches, compiled for GPUs that need not be there. See dry_run.py."""

import json
import re

import pytest
import triton
from support import ROOT, python, sass

from specforce.triton_kernels import target

pytestmark = pytest.mark.compiles
SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
KERNELS = re.findall(r"def (\w+_kernel)\(", "".join(path.read_text() for path in ROOT.glob("triton_kernels/**/*.py")))
SCALAR_LOADS = {
    "scan_logits_kernel": 1,  # the drafted token's logit
    "kv_refresh_kernel": 4,  # a tile of the features, whose rows of 129 are not aligned
    "clamp_pixels_kernel": 16,  # a pixel of three channels is not aligned
    "prope_kv_write_kernel": 2,  # the two gains, which are only a head wide
}
IN_OTHER_JOBS = {"hopper_attention_kernel", "list_blocks_kernel"}
# Another compiler may choose other registers and instructions. With one, the kernels must still compile and fit.
GATED = ("3.6.", "3.8.")
gated = pytest.mark.skipif(
    not triton.__version__.startswith(GATED), reason="machine code is gated on Triton 3.6 and 3.8"
)


def dry_run(job, arch=90):
    result = python(ROOT / "tests" / "support" / "dry_run.py", job, arch)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout)


def assert_fast_on_hopper(variants):
    if triton.__version__.startswith(GATED):
        for variant in variants:
            assert variant["STACK"] == 0 and variant["LDG.E.U16"] == SCALAR_LOADS.get(variant["name"], 0), variant
            if variant["name"] == "attention_kernel":
                assert 0 < variant["WARPGROUP.DEPBAR"] < variant["HGMMA"] / 2 and variant["UTMALDG"], variant


@pytest.mark.thorough  # .ci/run has sm_90
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_every_kernel_at_full_size(arch):
    variants = dry_run("engine", arch)["variants"]
    assert {variant["name"] for variant in variants} == set(KERNELS) - IN_OTHER_JOBS
    assert max(variant["shared"] for variant in variants) <= SHARED_BYTES[arch]
    attention = [variant for variant in variants if variant["name"] == "attention_kernel"]
    if arch < 90:
        assert all(variant["HMMA"] for variant in attention)
    if arch == 80:  # sm_86 has the same tiles and code, and less room
        assert max(variant["shared"] for variant in variants) <= 101376
    if arch == 90:
        assert_fast_on_hopper(variant for variant in variants if variant["label"] != "float32")


@pytest.mark.thorough
def test_the_largest_tiles_fit_the_smallest_gpu():
    variants = dry_run("largest", 86)["variants"]
    assert max(variant["shared"] for variant in variants) <= 101376
    assert [variant["HMMA"] > 0 for variant in variants if variant["name"] == "attention_kernel"] == [True]


@pytest.mark.thorough
def test_batches_14b_other_heads_and_tiny_inputs():
    variants = dry_run("corners")["variants"]
    assert {variant["label"] for variant in variants} == {"batch", "14B", "D=32", "D=64", "pointers", "tiny"}
    assert_fast_on_hopper(variant for variant in variants if variant["label"] not in ("pointers", "tiny"))
    pointers = next(variant for variant in variants if variant["label"] == "pointers")
    assert pointers["HGMMA"] and not pointers["UTMALDG"]


@pytest.mark.thorough
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_the_widest_heads_fit(arch):
    variants = dry_run("extended", arch)["variants"]
    assert [variant["name"] for variant in variants] == ["attention_kernel", "attention_merge_kernel"]
    assert max(variant["shared"] for variant in variants) <= SHARED_BYTES[arch]
    if arch == 90:
        assert_fast_on_hopper(variants)


@pytest.mark.thorough
@pytest.mark.parametrize("arch", [89, 90])
def test_every_extended_form_fits(arch):
    variants = dry_run("extended_corners", arch)["variants"]
    assert len({variant["label"] for variant in variants}) == 8
    assert max(variant["shared"] for variant in variants) <= SHARED_BYTES[arch]
    if arch == 90:
        assert_fast_on_hopper(variant for variant in variants if variant["label"] not in ("float32", "pointers"))


@pytest.mark.thorough  # .ci/run has it on Triton 3.6 too
@pytest.mark.parametrize("arch", [89, 120])
def test_8_bit_attention_beyond_hopper(arch):
    variants = [variant for variant in dry_run("plain_int8", arch)["variants"] if variant["name"] == "attention_kernel"]
    assert len(variants) == 6 and max(variant["shared"] for variant in variants) <= 99 << 10
    if triton.__version__.startswith(GATED):
        for variant in variants:
            assert variant["IMMA"] and variant["QMMA"] and not variant["HMMA"], variant
            assert variant["STACK"] == variant["LDG.E.U8"] == 0, variant


def test_tma_waits_for_triton_3_7_on_sm_120(monkeypatch):
    for version, archs in {(3, 6): [90, 100], (3, 7): [90, 100, 120]}.items():
        monkeypatch.setattr(target, "VERSION", version)
        assert [arch for arch in SHARED_BYTES if target.Target(arch, 1, 1).uses_tma] == archs


def loops_by_label(job, loops_each=1):
    result = dry_run(job)
    loops = {}
    for variant in result["variants"]:
        assert variant["STACK"] == 0, variant
        if variant["name"] == "hopper_attention_kernel":
            assert len(variant["loops"]) == 2 * loops_each  # for each consumer
            for loop in variant["loops"]:
                assert loop["overlapped"] == loop["exponentials"] == 66 and not loop["clobbered"], variant
        if variant["name"] == "hopper_attention_kernel" or variant["label"] == "triton":
            loops.setdefault(variant["label"], []).extend(variant["loops"])
    print(result["triton"], {label: [loop["instructions"] for loop in found] for label, found in loops.items()})
    return loops


@gated
@pytest.mark.thorough  # .ci/run has it
def test_attention_loops_are_short_and_overlap():
    loops = loops_by_label("hopper")
    for label, products, most in [("triton", 16, 485), ("hopper", 16, 480), ("int8", 8, 540)]:
        assert {loop["products"] for loop in loops[label]} == {products}
        assert max(loop["instructions"] for loop in loops[label]) <= most, loops[label]
    assert loops["triton"][0]["overlapped"] == 0  # so the counter can tell the two apart


@gated
@pytest.mark.thorough
def test_with_ranges_only_the_edges_loop_is_longer():
    loops = loops_by_label("ranged", loops_each=2)
    for label, edge, whole in [("triton", 630, 500), ("hopper", 590, 480), ("int8", 700, 545)]:
        lengths = [loop["instructions"] for loop in loops[label]]
        assert max(lengths[::2]) <= edge and max(lengths[1::2]) <= whole, (label, lengths)


@gated
@pytest.mark.thorough
def test_every_form_of_the_hopper_kernel():
    loops = loops_by_label("hopper_corners")
    assert set(loops) == {"masked", "batch", "D=32", "D=64", "D=128", "int8 batch", "int8 D=32", "int8 D=64", "tiles"}
    for label, found in loops.items():
        most = 545 if "int8" in label or label == "tiles" else 480  # three stages cost a division
        assert max(loop["instructions"] for loop in found) <= most, (label, found)


def issue_over_memory(launch):
    """The time to issue a launch's instructions on an H100, over the time to move its bytes at 2.7 TB/s.

    Each of 528 schedulers issues 0.75 instructions a cycle at 1.7 GHz. A special function or a conversion to an integer
    takes 8 cycles of its unit, and a shuffle 4.
    """

    def count(*prefixes):
        return sum(n for name, n in launch["mix"].items() if name.startswith(prefixes))

    cycles = max(count("") / 0.75, 8 * count("MUFU", "F2I", "FRND"), 4 * count("SHFL"))
    return launch["warps"] * cycles / (528 * 1.7e9) / (launch["bytes"] / 2.7e12)


@gated
@pytest.mark.thorough  # .ci/run has it
def test_small_kernels_are_bound_by_memory():
    result = dry_run("memory_bound")
    ratios = {launch["label"]: round(issue_over_memory(launch), 2) for launch in result["events"]}
    print(result["triton"], ratios)
    assert len(ratios) == 9 and max(ratios.values()) < 1
    assert not any(variant["STACK"] for variant in result["variants"])
    for launch in result["events"]:
        assert not [name for name in launch["mix"] if re.match(r"STG.*[US](8|16)", name)], launch


def test_the_counter_sees_an_operand_overwritten_in_flight():
    product = "QGMMA.64x128x32.F32.E4M3.E4M3 R24, R4, gdesc[UR4], R24, gsb0"
    body = [
        product,
        "MUFU.EX2 R7, R9",
        "MUFU.EX2 R8, R9",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        "MUFU.EX2 R4, R9",
        "BRA 0x0",
    ]
    listing = "".join(f"/*{16 * i:04x}*/ {line} ;\n" for i, line in enumerate(body))
    assert sass.measure(listing) == [sass.Loop(instructions=6, products=1, exponentials=3, overlapped=2, clobbered=1)]


@pytest.mark.thorough
@pytest.mark.parametrize("job", ["warm", "warm_every_way"])
def test_after_warm_up_nothing_is_compiled_planned_by_cudnn_or_captured(job):
    result = dry_run(job)
    assert {variant["label"] for variant in result["variants"]} == {"warm-up"}
    assert {tuple(event) for event in result["events"]} == {("warm-up", "plan"), ("warm-up", "capture")}
