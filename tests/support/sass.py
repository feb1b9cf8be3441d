"""What a cubin's SASS says about its instructions, and whether an attention loop's softmax runs under a wgmma."""

import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple

import triton


class Loop(NamedTuple):
    instructions: int
    products: int  # wgmma instructions
    exponentials: int
    overlapped: int  # the exponentials issued while a wgmma of the same warpgroup is in flight
    clobbered: int  # writes to a register that a wgmma in flight reads as its left operand


def dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def instruction_mix(sass):
    """Count the instructions by their full names, such as STG.E.128."""
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", sass)
    return Counter(name for name in names if name != "NOP")


def loop_bodies(sass):
    """The innermost loops that hold both a wgmma and an exponential, without their predicates."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?) *;", sass)}
    spans = []
    for at, text in code.items():
        # A failed barrier wait retries out of line and jumps back: that jump has a wait just before it, and is no loop.
        if (jump := re.match(r"BRA.*0x([0-9a-f]+)$", text)) and "TRYWAIT" not in code.get(at - 32, ""):
            body = [code[i] for i in range(int(jump[1], 16), at + 1, 16)]
            if all(any(word in line for line in body) for word in ("GMMA.", "MUFU.EX2")) and "EXIT" not in body:
                spans.append((int(jump[1], 16), at, body))
    return [body for a, b, body in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d, _ in spans)]


def with_products_in_flight(body):
    """Each line, and the wgmmas in flight when it issues.

    `gsb0` on a wgmma closes a group, and `WARPGROUP.DEPBAR.LE gsb0, n` waits until at most n groups are in flight.
    """
    groups = []
    group = []
    for counted in (False, True):  # the first lap finds what is in flight at the top of the loop
        for line in body:
            if "GMMA." in line:
                group.append(line)
                if "gsb0" in line:
                    groups.append(group)
                    group = []
            elif line.startswith("WARPGROUP.DEPBAR"):
                del groups[: max(0, len(groups) - int(line.split(",")[1], 16))]
            elif counted:
                yield line, [product for products in (*groups, group) for product in products]


def clobbers(line, products):
    written = re.match(r"\S+ R(\d+),", line)
    operands = [re.match(r"\S+ R\d+, R(\d+),", product) for product in products]
    return bool(written) and any(0 <= int(written[1]) - int(operand[1]) < 4 for operand in operands if operand)


def measure(sass):
    """One entry for each attention loop: a warp-specialised kernel has one for each consumer."""
    loops = []
    for body in loop_bodies(sass):
        lines = list(with_products_in_flight(body))
        exponentials = [bool(products) for line, products in lines if line.startswith("MUFU.EX2")]
        loops.append(
            Loop(
                instructions=len(body),
                products=sum("GMMA." in line for line in body),
                exponentials=len(exponentials),
                overlapped=sum(exponentials),
                clobbered=sum(clobbers(line, products) for line, products in lines),
            )
        )
    return loops
