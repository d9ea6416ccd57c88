from collections import Counter

import numpy as np
import pytest

import meshsim as ms
from meshsim.compute import Attention, Matmul, MemoryBound
from meshsim.formats import read_hlo

CHIP = ms.hardware("dgx-h100")
ADD = (
    "%add (a: f32[], b: f32[]) -> f32[] {\n%a = f32[] parameter(0)\nROOT %s = f32[] add(%a, %a)\n}"
)


@pytest.fixture
def read(tmp_path):
    def read(entry, others="", header="is_scheduled=true, num_partitions=8", **options):
        text = f"HloModule m, {header}\n\n{ADD}\n{others}\nENTRY %main {{\n{entry}\n}}\n"
        (tmp_path / "m.txt").write_text(text)
        return read_hlo(tmp_path / "m.txt", **options)

    return read


def collectives(workload):
    events = ms.predict(workload, ms.topology.switch(workload.ranks)).events
    return [(e.collective, e.nbytes, e.groups.tolist()) for e in events]


def seconds(*kernels):
    return pytest.approx(sum(ms.compute.estimate(each, CHIP).time for each in kernels))


ACROSS, WITHIN = [[0, 4], [1, 5], [2, 6], [3, 7]], [[0, 1, 2, 3], [4, 5, 6, 7]]
X = "%x = bf16[64,32]{1,0} parameter(0)\n"


@pytest.mark.parametrize(
    ("spelling", "groups"),
    [
        ("{{0,4},{1,5},{2,6},{3,7}}", ACROSS),
        ("{}", [list(range(8))]),
        ("[2,4]<=[8]", WITHIN),
        ("[2,4]<=[4,2]", WITHIN),
        ("[4,2]<=[2,4]T(1,0)", ACROSS),
        ("mesh['axis_0'=2,'axis_1'=1,'axis_2'=4] {'axis_0'}", ACROSS),
        ("mesh['a'=2,'b'=2,'c'=2] {'b','c'}", WITHIN),
        (
            "mesh['a'=2,'b'=4], device_ids=([2,4]T(1,0)) {'b':(2)2}",
            [[0, 4], [1, 5], [2, 6], [3, 7]],
        ),
        ("mesh['a'=8] {'a':(1)2}", ACROSS),
    ],
)
def test_every_spelling_of_groups(read, spelling, groups):
    line = f"ROOT %r = bf16[64,32] all-reduce(%x), channel_id=1, replica_groups={spelling}, "
    workload = read(X + line + "use_global_device_ids=true, to_apply=%add")
    assert collectives(workload) == [("all_reduce", 4096, groups)]


@pytest.mark.parametrize(
    ("line", "collective", "nbytes"),
    [
        ("bf16[256,32] all-gather(bf16[64,32]{1,0} %x), dimensions={0}", "all_gather", 16384),
        ("bf16[16,32] reduce-scatter(%x), dimensions={0}", "reduce_scatter", 4096),
        ("(bf16[64,32], /*index=1*/bf16[64,32]) all-reduce(%x, %x)", "all_reduce", 8192),
        ("bf16[64,32] all-to-all(%x), dimensions={0}", "all_to_all", 4096),
        ("bf16[64,32] ragged-all-to-all(%x, %x, %x)", "all_to_all", 4096),
        ("bf16[64,32] collective-broadcast(%x)", "broadcast", 4096),
    ],
)
def test_sizes_are_those_of_nccl_tests(read, line, collective, nbytes):
    workload = read(f"{X}ROOT %psum.8 = {line}, replica_groups=[2,4]<=[8]")
    assert collectives(workload) == [(collective, nbytes, WITHIN)]


def test_a_permute_moves_nothing_for_a_pair_that_stays(read):
    pairs = "source_target_pairs={{0,1},{1,0},{2,2},{4,6}}"
    trace = ms.predict(read(f"{X}%p = bf16[64,32] collective-permute(%x), {pairs}"), CHIP)
    assert np.argwhere(trace.traffic == 4096).tolist() == [[0, 1], [1, 0], [4, 6]]
    assert trace.bytes_moved == 3 * 4096


BIG = "%x = bf16[4096,4096] parameter(0)\n"
DOT = "%d = bf16[4096,4096] dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={0}\n"
GATHER = "bf16[32768,4096] all-gather(%x), replica_groups={}, dimensions={0}"
BUNDLE = "(bf16[4096,4096], bf16[32768,4096], u32[])"


@pytest.mark.parametrize(
    ("before", "after", "overlap", "combine"),
    [
        (f"%g = {GATHER}", "", False, sum),
        (f"%g = {GATHER}", "", True, max),
        (
            f"%s = {BUNDLE} all-gather-start(%x), replica_groups={{}}",
            "%g = bf16[32768,4096] all-gather-done(%s)",
            False,
            max,
        ),
        (
            f"%s = {BUNDLE} async-start(%x), calls=%wrapped",
            "%g = bf16[32768,4096] async-done(%s)",
            False,
            max,
        ),
        (
            f"%s = {BUNDLE} async-start(%x), calls=%wrapped\n%g = bf16[32768,4096] async-done(%s)",
            "",
            False,
            sum,
        ),
    ],
)
def test_only_asynchronous_collectives_overlap(read, before, after, overlap, combine):
    wrapped = f"%wrapped {{\n{BIG}ROOT %g = {GATHER}\n}}"
    root = "\nROOT %t = (bf16[4096,4096], bf16[32768,4096]) tuple(%d, %g)"
    machine = CHIP.ideal()
    trace = ms.predict(
        read(f"{BIG}{before}\n{DOT}{after}{root}", wrapped, overlap=overlap), machine
    )
    parts = (
        ms.estimate("all_gather", "256MiB", machine),
        ms.compute.estimate(Matmul(4096, 4096, 4096), machine),
    )
    assert trace.time == pytest.approx(combine(part.time for part in parts))
    assert len(trace.events) == 1


LOOP = """%body {
%p = (s32[], bf16[64,32], s32[]) parameter(0)
%i = s32[] get-tuple-element(%p), index=0
%x = bf16[64,32] get-tuple-element(%p), index=1
%n = s32[] get-tuple-element(%p), index=2
%two = s32[] constant(2)
%j = s32[] add(%i, %two)
%y = bf16[64,32] all-reduce(%x), replica_groups={}, to_apply=%add
ROOT %t = (s32[], bf16[64,32], s32[]) tuple(%j, %y, %n)
}
%test {
%p = (s32[], bf16[64,32], s32[]) parameter(0)
%i = s32[] get-tuple-element(%p), index=0
%n = s32[] get-tuple-element(%p), index=2
ROOT %c = pred[] compare(%i, %n), direction=LT
}"""


@pytest.mark.parametrize(
    ("limit", "config", "options", "trips", "note"),
    [
        ("parameter(1)", ', backend_config={"known_trip_count":{"n":"6"}}', {}, 6, ""),
        ("constant(10)", "", {}, 5, ""),
        ("parameter(1)", "", {}, 1, "loop w has no trip count, and is taken to run once"),
        ("parameter(1)", "", {"trips": 3}, 3, "taken to run 3 times"),
    ],
)
def test_loops_run_their_trips(read, limit, config, options, trips, note):
    entry = f"""{X}%n = s32[] {limit}
        %one = s32[] constant(1)
        %t = (s32[], bf16[64,32], s32[]) tuple(%one, %x, %n)
        ROOT %w = (s32[], bf16[64,32], s32[]) while(%t), condition=%test, body=%body{config}"""
    workload = read(entry, LOOP, **options)
    assert len(collectives(workload)) == trips
    assert note in str(workload)
    assert ("trip count" in str(workload)) == bool(note)


@pytest.mark.parametrize(
    ("table", "collective"),
    [
        ("0,16,32,48,0,16,32,48", "reduce_scatter"),
        ("0,0,16,16,32,32,48,48", "all_reduce"),
        ("...", "reduce_scatter"),
    ],
)
def test_an_all_reduce_is_scattered_only_if_each_of_a_group_keeps_another_part(
    read, table, collective
):
    entry = f"""{X}%r = bf16[64,32] all-reduce(%x), replica_groups=[2,4]<=[8], to_apply=%add
        %id = u32[] partition-id()
        %table = s32[8] constant({{{table}}})
        %row = s32[1] dynamic-slice(%table, %id), dynamic_slice_sizes={{1}}
        %first = s32[] reshape(%row)
        %zero = s32[] constant(0)
        ROOT %mine = bf16[16,32] dynamic-slice(%r, %first, %zero), dynamic_slice_sizes={{16,32}}"""
    assert collectives(read(entry)) == [(collective, 4096, WITHIN)]


def test_a_fusion_reads_its_operands_and_writes_its_result_once(read):
    fused = """%f {
        %a = f32[8,1024,1024] parameter(0)
        %b = f32[1024,1024] parameter(1)
        %s = f32[1,1024,1024] slice(%a), slice={[0:1], [0:1024], [0:1024]}
        %v = f32[1024,1024] bitcast(%s)
        %m = f32[1024,1024] multiply(%v, %b)
        ROOT %e = f32[1024,1024] add(%m, %b)\n}"""
    entry = """%a = f32[8,1024,1024] parameter(0)
        %b = f32[1024,1024] parameter(1)
        %y = f32[1024,1024] fusion(%a, %b), kind=kLoop, calls=%f
        ROOT %z = f32[1024,1024] custom-call(%y), custom_call_target="mine",
            metadata={op_name="a{b"}"""
    workload = read(entry, fused)
    assert ms.predict(workload, CHIP).time == seconds(MemoryBound("12MiB"), MemoryBound("8MiB"))
    assert "priced by their bytes: mine (1)" in str(workload)


@pytest.mark.parametrize(
    ("line", "kernel"),
    [
        (
            '(bf16[4,512,256], s8[64]) custom-call(%a, %b), custom_call_target="__cublas$gemm", '
            'backend_config={"gemm_backend_config":{"dot_dimension_numbers":'
            '{"lhs_contracting_dimensions":["2"],"lhs_batch_dimensions":["0"]}}}',
            Matmul(512, 256, 128, batch=4),
        ),
        (
            "bf16[4,512,256]{2,1,0:T(8,128)(2,1)} convolution(%a, %b), "
            "window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf",
            Matmul(2048, 256, 128),
        ),
        (
            "(bf16[4,512,128], u8[0]) custom-call(%a, %a, %a), "
            'custom_call_target="__cudnn$fmhaSoftmax", '
            'backend_config={"intermediate_tensor_shape":{"dimensions":["4","2","512","512"]},'
            '"mask_type":"CAUSAL","sliding_window_length":0}',
            Attention(4, 2, 512, 64, causal=True),
        ),
    ],
)
def test_accelerators_spellings_of_a_multiplication(read, line, kernel):
    entry = f"%a = bf16[4,512,128] parameter(0)\n%b = bf16[4,128,256] parameter(1)\n%c = {line}"
    trace = ms.predict(read(entry, header="is_scheduled=true"), CHIP)
    assert (trace.flops, trace.time) == (kernel.flops, seconds(kernel))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (f"{X}%y = bf16[64,32] add(%x, %z)", "y uses z"),
        (f"{X}%y = bf16[64,32] fusion(%x), calls=%gone", "'gone', which is missing"),
        (f"{X}%y = bf16[64,32] call(%x), to_apply=%main", "too deeply"),
        (f"{X}%y = bf16[64,32] add(%x", "line 10: it is no instruction"),
        ("%x = q7[4] parameter(0)", "'q7' is unknown"),
        (f"{X}%y = bf16[64,32] all-reduce(%x), replica_groups={{{{0,8}}}}", "y: .* but one is 8"),
        (f"{X}%y = bf16[64,32] all-reduce(%x), replica_groups=ring(8)", "unknown spelling"),
        (f'{X}%y = bf16[64,32] custom-call(%x), custom_call_target="Sharding"', "not partitioned"),
        (f"{X}%y = bf16[2] dot(%x, %x), lhs_contracting_dims={{5}}", "do not fit together"),
    ],
)
def test_bad_text_is_refused_with_the_cause(read, entry, message):
    with pytest.raises(ms.FormatError, match=message):
        read(entry)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"HloModule m\n{ADD}", "no ENTRY"),
        (f"HloModule m\nENTRY %main {{\n{X}", "cut short, in the computation main"),
        ("module @jit_f { func.func public @main() }", "StableHLO"),
    ],
)
def test_text_that_is_not_a_whole_module_is_refused(tmp_path, text, message):
    (tmp_path / "m.txt").write_text(text)
    with pytest.raises(ms.FormatError, match=message):
        read_hlo(tmp_path / "m.txt")


@pytest.fixture
def sharded(jax):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:8]).reshape(2, 4), ("dp", "tp"))

    def sharded(shape, *spec, dtype="bfloat16"):
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    return sharded


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_same_mlp_in_jax_and_in_arrays(jax, sharded, dtype):
    shapes = (64, 128), (128, 512), (512, 128)
    specs = ("dp", None), ("dp", "tp"), ("tp", "dp")
    arguments = [
        sharded(shape, *spec, dtype=dtype) for shape, spec in zip(shapes, specs, strict=True)
    ]
    result = sharded((64, 128), "dp", "tp").sharding
    jitted = jax.jit(lambda x, up, down: (x @ up) @ down, out_shardings=result)
    workload = ms.interop.jax.workload(jitted, *arguments)

    mesh = ms.Mesh({"dp": 2, "tp": 4}, CHIP)
    x, up, down = (
        ms.abstract(shape, dtype, mesh, ms.P(*spec))
        for shape, spec in zip(shapes, specs, strict=True)
    )
    with ms.trace() as ours:
        ms.reshard(x @ ms.all_gather(up, "dp") @ ms.all_gather(down, "dp"), ms.P("dp", "tp"))
    theirs = ms.predict(workload, mesh)

    def sent(trace):
        return Counter((e.collective, "".join(e.axis), e.nbytes) for e in trace.events)

    assert sent(theirs) == sent(ours)
    assert {e.collective for e in theirs.events} == {"all_gather", "reduce_scatter"}
    assert (theirs.bytes_moved, theirs.flops) == (ours.bytes_moved, ours.flops)
    assert workload.resized(32, "dp").ranks == 32


def test_undoing_the_cpus_widening_gives_the_module_from_before_it(jax, sharded, tmp_path):
    def loss(weights, x):
        def layer(x, w):
            return jax.nn.relu(x @ w[0].astype(x.dtype)) @ w[1].astype(x.dtype), None

        return (jax.lax.scan(layer, x, weights)[0].astype("float32") ** 2).sum()

    weights = (
        sharded((3, 64, 256), None, "dp", "tp", dtype="float32"),
        sharded((3, 256, 64), None, "tp", "dp", dtype="float32"),
    )
    jitted = jax.jit(jax.grad(loss), out_shardings=tuple(each.sharding for each in weights))
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_hlo_pass_re": "spmd-partition.*"}
    compiled = jitted.lower(weights, sharded((32, 64), "dp")).compile(compiler_options=dump)
    (tmp_path / "final").write_text(compiled.as_text())
    final, early = map(read_hlo, (tmp_path / "final", next(tmp_path.glob("*after_spmd-part*"))))
    assert sorted(collectives(final)) == sorted(collectives(early))
    # Two matmuls forward and four backward, in each of three layers.
    assert ms.predict(final, CHIP).flops == 3 * 6 * 2 * 32 * 64 * 256


def test_a_programs_own_float32_stays_wide(jax, sharded):
    def body(x):
        narrow, wide = jax.lax.psum(x, "tp"), jax.lax.psum(3 * x.astype("float32"), "tp")
        return (
            narrow
            + wide.astype(x.dtype)
            + jax.lax.all_gather(x.astype("float32"), "dp").sum(0).astype(x.dtype)
        )

    x = sharded((8, 512), "dp", "tp")
    mapped = jax.shard_map(
        body, mesh=x.sharding.mesh, in_specs=x.sharding.spec, out_specs=x.sharding.spec
    )
    total = Counter()
    for collective, nbytes, _ in collectives(ms.interop.jax.workload(jax.jit(mapped), x)):
        total[collective] += nbytes
    assert total == {"all_reduce": 512 * (2 + 4), "all_gather": 2 * 512 * 4}


def test_a_convolution_has_the_flops_that_xla_counts(jax):
    jitted = jax.jit(lambda x, k: jax.lax.conv(x, k, (2, 2), "SAME"))
    arguments = np.ones((2, 8, 15, 15), "float32"), np.ones((4, 8, 3, 3), "float32")
    flops = ms.predict(ms.interop.jax.workload(jitted, *arguments), CHIP).flops
    assert flops == pytest.approx(jitted.lower(*arguments).cost_analysis()["flops"], rel=0.01)
