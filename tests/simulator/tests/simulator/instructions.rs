//! Single instructions against values worked out from the PTX ISA's definitions.

use zero_simulator::{Finding, Simulator};

use crate::cuda::Gpu;
use crate::twins;

/// Runs `body` in each of `threads` threads, with the thread's index in `%t`. The result is `%r`, `%h`,
/// `%d` or `%p`, whichever was set. `%a` is the address where it goes, and holds zero.
fn evaluate(threads: u32, body: &str) -> Vec<u64> {
    let ptx = format!(
        ".version 8.1\n.target sm_80\n.address_size 64\n.const .align 4 .u32 table[3] = {{7, 8}};
        .func (.param .b32 result) larger(.param .b32 a, .param .b32 b) {{
            .reg .pred %p; .reg .b32 %r<2>; ld.param.b32 %r0, [a]; ld.param.b32 %r1, [b]; st.param.b32 [result], %r0;
            setp.gt.u32 %p, %r0, %r1; @%p ret; st.param.b32 [result], %r1; ret;
        }}
        .visible .entry test(.param .u64 out) {{
            .reg .pred %p, %p<2>; .reg .b16 %h, %h<2>; .reg .b32 %t, %r, %r<4>; .reg .b64 %a, %d, %d<2>;
            .shared .align 16 .b8 pad[256]; .local .align 8 .b8 stack[16];
            mov.pred %p, 0; mov.b16 %h, 0; mov.b32 %r, 0; mov.b64 %d, 0; mov.u32 %t, %tid.x;
            ld.param.u64 %a, [out]; mad.wide.u32 %a, %t, 8, %a;
            {body};
            cvt.u64.u32 %d0, %r; or.b64 %d, %d, %d0; cvt.u64.u16 %d0, %h; or.b64 %d, %d, %d0;
            @%p or.b64 %d, %d, 1;
            st.u64 [%a], %d;
        }}"
    );
    let gpu = Gpu::with_ptx(0, &ptx);
    let out = gpu.buffer(&vec![0u64; threads as usize]);
    gpu.launch("test", [1, 1], threads, &[out]);
    gpu.download(out, threads as usize)
}

fn check(cases: &[(&str, u64)]) {
    Simulator::new().run(|| {
        for &(body, want) in cases {
            let got = evaluate(1, body)[0];
            assert!(got == want, "{body}: got {got:#x}, want {want:#x}");
        }
    });
}

#[test]
fn integers() {
    check(&[
        ("add.s16 %h, 32767, 1", 0x8000),
        ("mul.hi.s32 %r, -2, 3", 0xFFFF_FFFF),
        ("mul.hi.u32 %r, -2, 3", 2),
        ("mul.hi.u64 %d, -1, -1", u64::MAX - 1),
        ("mul.hi.s64 %d, -1, -1", 0),
        ("mul.wide.s32 %d, -3, 5", -15i64 as u64),
        ("mul.wide.u16 %r, -1, -1", 0xFFFE_0001),
        ("mad.wide.u32 %d, -1, 2, 2", 1 << 33),
        ("mad.lo.s32 %r, 3, -4, 20", 8),
        ("div.s32 %r, -7, 2", 0xFFFF_FFFD),
        ("rem.s32 %r, -7, 2", 0xFFFF_FFFF),
        ("div.u64 %d, -1, 3", 0x5555_5555_5555_5555),
        ("min.s16 %h, -1, 1", 0xFFFF),
        ("min.u16 %h, -1, 1", 1),
        ("abs.s32 %r, -5", 5),
        ("add.cc.u64 %d0, -1, 1; addc.cc.u64 %d0, -1, 0; addc.u64 %d, 4, 0", 5),
        ("add.cc.s32 %r0, -2, 1; addc.s32 %r, 4, 0", 4),
        ("sub.cc.u32 %r0, 0, 1; subc.u32 %r, 4, 0", 3),
        ("mad.lo.cc.u32 %r0, -1, -1, -1; madc.hi.u32 %r, -1, -1, 0", 0xFFFF_FFFF),
        ("add.u32 %r0, -1, 1; setp.eq.u32 %p, %r0, 0", 1),
        ("setp.lt.s32 %p, -1, 0", 1),
        ("setp.lt.u32 %p, -1, 0", 0),
        ("setp.eq.u32 %p0, 1, 1; setp.lt.and.s32 %p1|%p, 2, 1, %p0", 1),
        ("setp.eq.u32 %p0, 1, 1; setp.lt.and.s32 %p, 1, 2, !%p0", 0),
        ("setp.eq.u32 %p0, 1, 1; not.pred %p0, %p0; selp.b32 %r, 3, 4, %p0", 4),
        ("setp.eq.u32 %p0, 1, 1; @!%p0 mov.b32 %r, 1; @%p0 add.u32 %r, %r, 2", 2),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 %r, 1, 32", 0),
        ("shl.b64 %d, 1, 64", 0),
        ("shr.s32 %r, -8, 99", 0xFFFF_FFFF),
        ("shr.u16 %h, -1, 4", 0x0FFF),
        ("popc.b32 %r, -1", 32),
        ("clz.b32 %r, 0", 32),
        ("clz.b64 %r, 256", 55),
        ("brev.b32 %r, 3", 0xC000_0000),
        ("bfind.u32 %r, 0", 0xFFFF_FFFF),
        ("bfind.s32 %r, -5", 2),
        ("bfind.shiftamt.u64 %r, 2", 62),
        ("bfe.u32 %r, 0xABCD1234, 20, 8", 0xBC),
        ("bfe.s32 %r, 0xABCD1234, 20, 8", 0xFFFF_FFBC),
        ("bfe.s32 %r, 0xABCD1234, 28, 8", 0xFFFF_FFFA),
        ("bfe.u32 %r, 0xABCD1234, 28, 8", 0xA),
        ("bfe.s32 %r, -1, 4, 0", 0),
        ("bfi.b32 %r, 0xFFF5, 0x12345678, 8, 4", 0x1234_5578),
        ("bfi.b64 %d, -1, 0, 60, 8", 0xF << 60),
        ("prmt.b32 %r, 0x33221100, 0x77665544, 0x7531", 0x7755_3311),
        ("prmt.b32 %r, 0x00007F80, 0, 0x9810", 0x00FF_7F80),
        ("shf.l.wrap.b32 %r, 0xAABBCCDD, 0x11223344, 40", 0x2233_44AA),
        ("shf.r.wrap.b32 %r, 0xAABBCCDD, 0x11223344, 8", 0x44AA_BBCC),
        ("shf.r.clamp.b32 %r, 0xAABBCCDD, 0x11223344, 40", 0x1122_3344),
        ("mov.b16 %h0, -1; mov.b16 %h1, 2; mov.b32 %r, {%h0, %h1}", 0x0002_FFFF),
        (
            "mov.b64 %d0, 0x1122334455667788; { .reg .b32 low; mov.b64 {low, %r}, %d0; }; mov.b32 %r0, 0",
            0x1122_3344,
        ),
    ]);
}

#[test]
fn floats() {
    check(&[
        // (1 + 2^-12)^2 - (1 + 2^-11) is 2^-24, unless the product is rounded first.
        ("fma.rn.f32 %r, 0f3F800800, 0f3F800800, 0fBF801000", 0x3380_0000),
        ("mul.rn.f32 %r, 0f3F800800, 0f3F800800; add.rn.f32 %r, %r, 0fBF801000", 0),
        ("div.rn.f32 %r, 0f3F800000, 0f40400000", 0x3EAA_AAAB),
        ("sqrt.rn.f32 %r, 0f40000000", 0x3FB5_04F3),
        ("sqrt.rn.f64 %d, 0d4000000000000000", 0x3FF6_A09E_667F_3BCD),
        ("rcp.rn.f64 %d, 0d4008000000000000", 0x3FD5_5555_5555_5555),
        ("sub.f32 %r, 0f7F800000, 0f7F800000", 0x7FFF_FFFF),
        ("add.f32 %r, 0f00000001, 0f00000001", 2),
        ("add.ftz.f32 %r, 0f00000001, 0f00000001", 0),
        ("min.f32 %r, 0f00000000, 0f80000000", 0x8000_0000),
        ("max.f32 %r, 0f7FC00000, 0fBF800000", 0xBF80_0000),
        ("copysign.f32 %r, 0fBF800000, 0f40000000", 0xC000_0000),
        ("setp.ne.f32 %p, 0f7FC00000, 0f3F800000", 0),
        ("setp.neu.f32 %p, 0f7FC00000, 0f3F800000", 1),
        ("setp.geu.f64 %p, 0d0000000000000000, 0d3FF0000000000000", 0),
        ("testp.finite.f32 %p, 0f7F800000", 0),
    ]);
}

#[test]
fn directed_rounding() {
    check(&[
        // 1 + 2^-100, whose small part is lost even in double precision.
        ("add.rp.f32 %r, 0f3F800000, 0f0D800000", 0x3F80_0001),
        ("add.rz.f32 %r, 0f3F800000, 0f0D800000", 0x3F80_0000),
        ("sub.rz.f32 %r, 0f3F800000, 0f0D800000", 0x3F7F_FFFF),
        ("sub.rm.f32 %r, 0fBF800000, 0f0D800000", 0xBF80_0001),
        ("sub.rm.f32 %r, 0f3F800000, 0f3F800000", 0x8000_0000),
        ("fma.rm.f32 %r, 0f3F000000, 0f437D0000, 0f4B400001", 0x4B40_007F),
        ("mul.rz.f32 %r, 0f7F000000, 0f7F000000", 0x7F7F_FFFF),
        ("mul.rp.f32 %r, 0f00000001, 0f00000001", 1),
        ("div.rz.f32 %r, 0f3F800000, 0f40400000", 0x3EAA_AAAA),
        ("cvt.rm.f32.s32 %r, -16777217", 0xCB80_0001),
        ("cvt.rp.f32.s32 %r, -16777217", 0xCB80_0000),
        ("cvt.rp.f32.u64 %r, 0x8000000000000001", 0x5F00_0001),
        ("cvt.rz.bf16.f32 %h, 0f3F80FFFF", 0x3F80),
        ("cvt.rz.f16.f32 %h, 0f7F000000", 0x7BFF),
    ]);
}

#[test]
fn approximations_and_clamps() {
    check(&[
        ("ex2.approx.ftz.f32 %r, 0f40400000", 0x4100_0000),
        ("ex2.approx.f32 %r, 0fC3000000", 0x0020_0000),
        ("ex2.approx.ftz.f32 %r, 0fC3000000", 0),
        ("ex2.approx.f32 %r, 0fFF800000", 0),
        ("lg2.approx.f32 %r, 0f41000000", 0x4040_0000),
        ("rsqrt.approx.f32 %r, 0f40800000", 0x3F00_0000),
        ("rcp.approx.ftz.f32 %r, 0f80000001", 0xFF80_0000),
        ("div.approx.f32 %r, 0f7F000000, 0f7F000000", 0),
        ("div.full.f32 %r, 0f7F000000, 0f7F000000", 0x3F80_0000),
        // tanh(1) is 0x3F42F7D6.
        ("tanh.approx.f32 %r, 0f3F800000", 0x3F42_F000),
        ("cvt.sat.f32.f32 %r, 0f40000000", 0x3F80_0000),
        ("cvt.sat.f32.f32 %r, 0f7FC00000", 0),
        ("add.sat.f32 %r, 0fBF800000, 0f3F000000", 0),
        ("max.NaN.f32 %r, 0f7FC00000, 0f3F800000", 0x7FFF_FFFF),
        ("cvt.sat.s8.s32 %r, -300", 0xFFFF_FF80),
        ("lop3.b32 %r, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
    ]);
}

#[test]
fn half_precision() {
    check(&[
        ("add.f16 %h, 0x3C00, 0x1000", 0x3C00),
        ("add.f16 %h, 0x3C01, 0x1000", 0x3C02),
        ("mul.f16 %h, 0x7BFF, 0x4000", 0x7C00),
        ("sub.f16x2 %r, 0x40003C00, 0x3C004000", 0x3C00_BC00),
        // 1.0625^2 is a tie, which the tiny addend breaks.
        ("fma.rn.bf16 %h, 0x3F88, 0x3F88, 0x0080", 0x3F91),
        ("fma.rn.bf16 %h, 0x3F88, 0x3F88, 0", 0x3F90),
        ("fma.rn.bf16x2 %r, 0x40003F80, 0x40404040, 0x3F80BF80", 0x40E0_4000),
        ("fma.rn.relu.f16 %h, 0xBC00, 0x3C00, 0", 0),
        ("neg.bf16x2 %r, 0x3F80C000", 0xBF80_4000),
        ("max.bf16 %h, 0x7FC0, 0xBF80", 0xBF80),
        ("setp.le.f16 %p, 0xBC00, 0x3C00", 1),
        ("set.le.f32.f32 %r, 0fBF800000, 0f3F800000", 0x3F80_0000),
        ("set.gt.u32.f16x2 %r, 0x40003C00, 0x3C004000", 0xFFFF_0000),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rn.bf16.f32 %h, 0f3F808000", 0x3F80),
        ("cvt.rn.bf16.f32 %h, 0f3F818000", 0x3F82),
        ("cvt.rn.bf16.f32 %h, 0f7F7FFFFF", 0x7F80),
        ("cvt.rn.bf16.f32 %h, 0fFFC00001", 0x7FFF),
        ("cvt.rn.f16.f32 %h, 0f477FF000", 0x7C00),
        ("cvt.rn.f16.f32 %h, 0f33000000", 0),
        ("cvt.rn.f16.f32 %h, 0f33000001", 1),
        // Just above a tie, by less than single precision can hold.
        ("cvt.rn.f16.f64 %h, 0d3FF0020000000001", 0x3C01),
        ("cvt.rn.bf16x2.f32 %r, 0f3F800000, 0fC0000000", 0x3F80_C000),
        ("mov.b16 %h0, 1; cvt.f32.f16 %r, %h0", 0x3380_0000),
        ("cvt.rn.f32.f64 %r, 0d3FF0000010000000", 0x3F80_0000),
        ("cvt.f64.f32 %d, 0fC0000000", 0xC000 << 48),
        ("cvt.rn.f32.u64 %r, 0x8000008000000001", 0x5F00_0001),
        ("cvt.rn.f32.s32 %r, -3", 0xC040_0000),
        ("cvt.rni.s32.f32 %r, 0f40200000", 2),
        ("cvt.rmi.s32.f32 %r, 0fBF000000", 0xFFFF_FFFF),
        ("cvt.rzi.u32.f32 %r, 0fC0400000", 0),
        ("cvt.rzi.s32.f32 %r, 0f7F800000", 0x7FFF_FFFF),
        ("cvt.rzi.s32.f32 %r, 0f7FC00000", 0),
        ("cvt.rzi.s64.f32 %d, 0f7FC00000", 1 << 63),
        ("cvt.rpi.f32.f32 %r, 0f3F000000", 0x3F80_0000),
        ("mov.b32 %r0, 0x180; cvt.s64.s8 %d, %r0", -128i64 as u64),
        ("mov.b32 %r0, -1; cvt.u64.u32 %d, %r0", 0xFFFF_FFFF),
    ]);
}

#[test]
fn memory() {
    check(&[
        ("st.shared.u32 [pad], 0x80FF; ld.shared.s8 %r, [pad+1]", 0xFFFF_FF80),
        (
            "mov.b16 %h0, 1; mov.b16 %h1, -2; st.local.v4.u16 [stack+8], {%h0, %h1, %h0, %h0}; ld.local.u64 %d, [stack+8]",
            0x0001_0001_FFFE_0001,
        ),
        ("mov.u64 %d1, pad; cvta.shared.u64 %d1, %d1; st.u32 [%d1+8], 6; ld.shared.u32 %r, [pad+8]", 6),
        (
            "mov.u64 %d1, stack; cvta.local.u64 %d1, %d1; st.local.u32 [stack], 5; add.u64 %d1, %d1, 4; ld.u32 %r, [%d1+-4]",
            5,
        ),
        ("ld.const.u32 %r0, [table+4]; ld.const.u32 %r1, [table+8]; add.u32 %r, %r0, %r1", 8),
        ("red.global.add.u32 [%a], 5; atom.global.max.s32 %r0, [%a], -1; atom.exch.b32 %r, [%a], 0", 5),
        ("atom.cas.b32 %r0, [%a], 1, 7; atom.cas.b32 %r0, [%a], 0, 9; ld.u32 %r, [%a]", 9),
        (
            "atom.inc.u32 %r0, [%a], 1; atom.inc.u32 %r0, [%a], 1; atom.dec.u32 %r0, [%a], 6; ld.u32 %r, [%a]",
            6,
        ),
    ]);
}

#[test]
fn warps_and_blocks() {
    type Expected = fn(u64) -> u64;
    let cases: [(&str, Expected); 14] = [
        ("shfl.sync.down.b32 %r, %t, 3, 31, -1", |t| if t % 32 < 29 { t + 3 } else { t }),
        ("shfl.sync.up.b32 %r0|%p, %t, 3, 0, -1", |t| (t % 32 >= 3).into()),
        ("shfl.sync.bfly.b32 %r, %t, 5, 31, -1", |t| t ^ 5),
        ("shfl.sync.idx.b32 %r, %t, 2, 0x181F, -1", |t| t / 8 * 8 + 2),
        (
            "setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r, %p0, -1",
            |t| if t < 32 { 0xFFFF_FFFF } else { 7 },
        ),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.all.pred %p, %p0, -1", |t| (t < 32).into()),
        ("redux.sync.max.u32 %r, %t, -1", |t| t | 31),
        ("setp.lt.u32 %p0, %t, 35; bar.red.popc.u32 %r, 0, %p0", |_| 35),
        ("setp.eq.u32 %p0, %t, 63; bar.red.or.pred %p, 0, %p0", |_| 1),
        // Lanes leave a loop one by one, and meet again after it.
        (
            "TOP: add.u32 %r, %r, 3; setp.le.u32 %p0, %r, %t; @%p0 bra TOP; shfl.sync.bfly.b32 %r, %r, 16, 31, -1",
            |t| (t ^ 16) / 3 * 3 + 3,
        ),
        // Each half of a warp has its own members.
        ("and.b32 %r0, %t, 16; shl.b32 %r0, 0xFFFF, %r0; redux.sync.min.u32 %r, %t, %r0", |t| t / 16 * 16),
        // Lanes on two paths exchange through different instructions.
        (
            "and.b32 %r0, %t, 1; setp.eq.u32 %p0, %r0, 0; add.u32 %r1, %t, 100;
            @%p0 shfl.sync.bfly.b32 %r, %t, 1, 31, -1; @!%p0 shfl.sync.bfly.b32 %r, %r1, 1, 31, -1",
            |t| if t % 2 == 0 { t + 101 } else { t - 1 },
        ),
        (
            "{ .param .b32 x; .param .b32 y; .param .b32 z; st.param.b32 [x], %t; st.param.b32 [y], 9;
            call.uni (z), larger, (x, y); ld.param.b32 %r, [z]; }",
            |t| t.max(9),
        ),
        // Element (r, c) is 8r + c, and lane t gets (2 (t % 4), t / 4) and the one below it.
        ("mad.lo.u32 %r0, %laneid, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %r, %r0", |t| {
            (t % 4 * 16 + t % 32 / 4) * 0x10001 + (8 << 16)
        }),
    ];
    Simulator::new().run(|| {
        for (body, want) in cases {
            assert_eq!(evaluate(64, body), (0..64).map(want).collect::<Vec<_>>(), "{body}");
        }
    });
}

#[test]
fn a_warp_barrier_orders_only_its_own_warp() {
    twins(Finding::ThreadRace, |planted| {
        let flip = if planted { 128 } else { 4 };
        let body = format!(
            "mov.u32 %r0, pad; mad.lo.u32 %r0, %t, 4, %r0; st.shared.u32 [%r0], 0; bar.sync 0;
            st.shared.u32 [%r0], %t; bar.warp.sync -1; xor.b32 %r0, %r0, {flip}; ld.shared.u32 %r, [%r0]"
        );
        assert_eq!(evaluate(64, &body), (0..64).map(|t| t ^ 1).collect::<Vec<_>>());
    });
}

/// Each thread copies its own index to shared memory, waits as `wait` says, and reads its neighbour's.
fn copy_and_swap(wait: &str) {
    let body = format!(
        "st.u32 [%a], %t; mov.u32 %r0, pad; mad.lo.u32 %r0, %t, 4, %r0; cp.async.ca.shared.global [%r0], [%a], 4;
        {wait}; xor.b32 %r0, %r0, 4; ld.shared.u32 %r, [%r0]"
    );
    assert_eq!(evaluate(64, &body), (0..64).map(|t| t ^ 1).collect::<Vec<_>>());
}

#[test]
fn an_asynchronous_copy_needs_its_wait_and_then_a_barrier() {
    Simulator::new().run(|| {
        copy_and_swap("cp.async.wait_all; bar.sync 0");
        copy_and_swap(
            "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1; bar.warp.sync -1",
        );
    });
    for wait in [
        "bar.sync 0",
        "cp.async.wait_all",
        "bar.sync 0; cp.async.wait_all",
        "cp.async.wait_group 0; bar.sync 0",
        "cp.async.commit_group; cp.async.wait_group 1; bar.sync 0",
    ] {
        Simulator::new().expect(Finding::ThreadRace, || copy_and_swap(wait));
    }
}

#[test]
fn an_asynchronous_copy_fills_what_it_does_not_read_with_zeros() {
    let copy = |from: &str, read: &str| {
        format!(
            "st.u64 [%a], -1; cp.async.ca.shared.global [pad], [{from}], 8, {read}; cp.async.wait_all; ld.shared.u64 %d, [pad]"
        )
    };
    let ignored = format!("setp.eq.u32 %p0, 1, 1; {}", copy("%a+800", "%p0"));
    check(&[
        (&copy("%a", "3"), 0xFF_FFFF),
        (&copy("%a+800", "0"), 0),
        (&ignored, 0),
        (&copy("%a", "%p"), u64::MAX),
    ]);
}

#[test]
fn races_are_found_to_the_byte_in_any_mix_of_widths() {
    let (first, second) = ("setp.eq.u32 %p0, %t, 0; @%p0", "setp.eq.u32 %p1, %t, 1; @%p1");
    let other_warp = second.replace("%t, 1", "%t, 40");
    for (space, base) in [("shared", "pad"), ("global", "%d1")] {
        for second in [second, &other_warp] {
            let run = |one: &str, other: &str| {
                let setup = "ld.param.u64 %d1, [out]; setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u64 [pad], 0; bar.sync 0";
                let body = format!("{setup}; {first} {one}; {second} {other}; bar.sync 0");
                evaluate(64, &body.replace("SPACE", space).replace("BASE", base));
            };
            Simulator::new().run(|| {
                run("st.SPACE.u16 [BASE], 1", "st.SPACE.u8 [BASE+2], 1");
                run("ld.SPACE.u32 %r, [BASE]", "ld.SPACE.u64 %d, [BASE]");
                run("red.SPACE.add.u32 [BASE], 1", "red.SPACE.add.u32 [BASE], 1");
            });
            for (one, other) in [
                ("st.SPACE.u32 [BASE], 1", "st.SPACE.u8 [BASE+2], 1"),
                ("ld.SPACE.u8 %h, [BASE+7]", "st.SPACE.u64 [BASE], 1"),
                ("red.SPACE.add.u32 [BASE], 1", "ld.SPACE.u16 %h, [BASE+2]"),
                // The writer is the first of many readers.
                ("mov.u32 %r, 0; ld.SPACE.u32 %r, [BASE]", "st.SPACE.u32 [BASE], 1"),
            ] {
                Simulator::new().expect(Finding::ThreadRace, || run(one, other));
            }
        }
    }
}

#[test]
fn a_load_by_a_whole_warp_races_with_a_store_by_any_of_its_lanes() {
    for space in ["shared", "global"] {
        let base = if space == "shared" { "pad" } else { "%d1" };
        for lane in [0, 1, 31] {
            twins(Finding::ThreadRace, |planted| {
                let barrier = if planted { "" } else { "bar.warp.sync -1;" };
                let body = format!(
                    "ld.param.u64 %d1, [out]; setp.eq.u32 %p0, %t, {lane}; @%p0 st.shared.u32 [pad], 0; bar.sync 0;
                    ld.{space}.u32 %r, [{base}]; {barrier} @%p0 st.{space}.u32 [{base}], 0; bar.sync 0"
                );
                assert_eq!(evaluate(32, &body), [0; 32]);
            });
        }
    }
}

#[test]
fn a_matrix_instruction_needs_the_whole_warp() {
    twins(Finding::Deadlock, |planted| {
        evaluate(32 - u32::from(planted), "movmatrix.sync.aligned.m8n8.trans.b16 %r, %t");
    });
}

#[test]
fn threads_at_different_barriers_are_a_deadlock() {
    twins(Finding::Deadlock, |planted| {
        let low = if planted { 32 } else { 64 };
        evaluate(64, &format!("setp.lt.u32 %p0, %t, {low}; @%p0 bar.sync 0; @!%p0 bar.sync 0"));
    });
}

#[test]
fn shared_memory_starts_unwritten() {
    twins(Finding::Unwritten, |planted| {
        evaluate(1, &format!("st.shared.u32 [pad], 1; ld.shared.u32 %r, [pad+{}]", 4 * u8::from(planted)));
    });
}

#[test]
fn a_trap_is_reported() {
    twins(Finding::Trap, |planted| {
        drop(evaluate(2, &format!("setp.eq.u32 %p0, %t, {}; @%p0 trap", 2 - u8::from(planted))))
    });
}

#[test]
fn an_unknown_instruction_is_an_error_even_if_it_never_runs() {
    let skipping =
        |instruction: &str| drop(evaluate(1, &format!("bra END; {instruction}; END: add.u32 %r, 1, 1")));
    Simulator::new().run(|| skipping("add.rn.f32 %r, %r, %r"));
    for unknown in [
        "frobnicate.b32 %r, %r",
        "add.rz.f64 %d, %d, %d",
        "ex2.f32 %r, %r",
        "add.rn.frob.f32 %r, %r, %r",
        "cp.async.cg.shared.global [pad], [%a], 8",
        "call.uni missing, ()",
        "atom.add.f32 %r, [%a], %r",
        "ld.acquire.gpu.u32 %r, [%a]",
        "add.u32 %r, %r",
        "add.u32 %r, %r, %r9",
        "bra NOWHERE",
    ] {
        Simulator::new().expect(Finding::InvalidPtx, || skipping(unknown));
    }
}
