"""The estimate of a GPU step, on a program small enough to work out by hand."""

import pytest

from train.tools.hlo import Compiled, Instruction, group_of
from train.tools.step_time import estimate_step
from train.tools.targets import GPUS

PROGRAM = """HloModule step

%take (table: f32[1000000,1000], ids: s32[100000]) -> bf16[100000,1000] {
  %table = f32[1000000,1000]{1,0} parameter(0)
  %ids = s32[100000]{0} parameter(1)
  %rows = f32[100000,1000]{1,0} gather(%table, %ids), offset_dims={1}
  ROOT %narrow = bf16[100000,1000]{1,0} convert(%rows)
}

%body (x: bf16[100000,1000], w: bf16[4000,1000]) -> bf16[100000,4000] {
  %x = bf16[100000,1000]{1,0} parameter(0)
  %w = bf16[4000,1000]{1,0} parameter(1)
  ROOT %y = (bf16[100000,4000]{1,0}, s8[33554432]{0}) custom-call(%x, %w), GEMM
}

%test (n: s32[]) -> pred[] {
  ROOT %go = pred[] parameter(0)
}

ENTRY %main (table: f32[1000000,1000], ids: s32[100000]) -> f32[] {
  %table = f32[1000000,1000]{1,0} parameter(0)
  %ids = s32[100000]{0} parameter(1)
  %q = bf16[4,8192,32,128]{3,2,1,0} parameter(2)
  %found = bf16[100000,1000]{1,0} fusion(%table, %ids), kind=kLoop, calls=%take
  %loop = (s32[]) while(%found), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"12"}}
  %mixed = (bf16[4,32,8192,128]{3,1,2,0}, u8[16]{0}) custom-call(%q, %q, %q), FMHA
  %sum = f32[1000000,1000]{1,0} all-reduce-start(%table), replica_groups=GROUPS
  ROOT %done = f32[1000000,1000]{1,0} all-reduce-done(%sum)
}
"""
PROGRAM = PROGRAM.replace("GEMM", 'backend_config={"lhs_contracting_dimensions":["1"]}')
PROGRAM = PROGRAM.replace("FMHA", 'custom_call_target="__cudnn$fmhaSoftmax", backend_config={"mask_type": "CAUSAL"}')


@pytest.mark.parametrize(
    ("groups", "sent", "speed"), [("[1,8]<=[8]", 2 * 7 / 8, 450e9), ("[8,2]<=[2,8]T(1,0)", 2 * 1 / 2, 50e9)]
)
def test_each_kind_of_work_is_counted_as_often_as_it_runs(groups, sent, speed):
    step = estimate_step(Compiled(PROGRAM.replace("GROUPS", groups)), GPUS["h100"])
    seconds = {
        "memory": (4e8 + 4e5 + 2e8) / (0.9 * 3.352e12) + 2e-6,  # only the rows that it takes
        "matmul": 12 * (2 * 1e5 * 1000 * 4000 / (0.7 * 989e12) + 2e-6),
        "attention": 4 * 32 * 2 * 2 * 8192**2 / 2 * 128 / (0.35 * 989e12) + 2e-6,
        "collective": 4e9 * sent / (0.8 * speed) + 2e-6,
    }
    assert step["ms_by_kind"] == pytest.approx({kind: 1e3 * x for kind, x in seconds.items()})
    assert [row["count"] for row in step["costliest"]] == [1, 12, 1, 1]


def test_a_loop_of_unknown_length_makes_the_host_wait():
    assert Compiled(PROGRAM).host_waits() == []
    ((loop, _),) = Compiled(PROGRAM.replace("known_trip_count", "other")).host_waits()
    assert loop.name == "loop"


@pytest.mark.parametrize(
    ("groups", "devices"),
    [
        ("{{0,2},{1,3}}", [0, 2]),
        ("[4,2]<=[2,4]T(1,0)", [0, 4]),
        ("mesh['data'=2,'fsdp'=3,'tensor'=2] {'fsdp'}", [0, 2, 4]),
    ],
)
def test_each_way_to_write_a_collectives_devices(groups, devices):
    assert (
        group_of(Instruction("sum", "f32[]", "all-reduce", f"%x), replica_groups={groups}, to_apply=%add")) == devices
    )
