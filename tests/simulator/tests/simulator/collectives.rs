//! NCCL among processes and threads.

use std::thread;
use std::time::Duration;

use zero_simulator::{Finding, Simulator};

use crate::cuda::Gpu;
use crate::nccl::{self, BF16, Comm, F32, IN_PROGRESS, INVALID_USAGE, Id, MAX, REMOTE_ERROR, SUM, U8, group};

/// As [`crate::twins`], for processes that share a communicator.
fn twins(finding: Finding, ranks: usize, body: impl Fn(bool, usize, &Gpu, &Comm)) {
    let run = |planted, rank| {
        let (gpu, comm) = Comm::world(rank, ranks);
        body(planted, rank, &gpu, &comm);
        gpu.context.synchronize().unwrap();
        comm.close();
    };
    for seed in 0..2 {
        let simulator = Simulator::new().seed(seed);
        simulator.run_ranks(ranks, |rank| run(false, rank));
        simulator.expect_of_ranks(finding, ranks, |rank| run(true, rank));
    }
}

fn on_threads(ranks: usize, body: impl Fn(usize) + Sync) {
    let body = &body;
    thread::scope(|scope| (0..ranks).for_each(|rank| drop(scope.spawn(move || body(rank)))));
}

/// Every operation, on three ranks.
fn suite(gpu: &Gpu, comm: Comm, rank: usize) {
    let ok = |code| assert_eq!(comm.settle(code), 0);
    let me = rank as f32;
    let (input, output) = (gpu.buffer(&[me, 10.0 * me, -me]), gpu.allocate(36));
    ok(comm.all_reduce(input, output, 3, F32, MAX));
    assert_eq!(gpu.download::<f32>(output, 3), [2.0, 20.0, 0.0]);
    ok(comm.reduce_scatter(input, output, 1, F32, SUM));
    assert_eq!(gpu.download::<f32>(output, 1), [[3.0, 30.0, -3.0][rank]]);
    ok(comm.broadcast(if rank == 1 { input } else { 0 }, output, 3, F32, 1));
    assert_eq!(gpu.download::<f32>(output, 3), [1.0, 10.0, -1.0]);

    // Larger than a socket's buffer, in place, and grouped with another type.
    let share = 1 << 20;
    let bytes = gpu.allocate(3 * share);
    let mine = bytes + (rank * share) as u64;
    gpu.upload(mine, &vec![rank as u8; share]);
    ok(group(|| {
        assert_eq!([comm.all_gather(mine, bytes, share, U8), comm.all_gather(input, output, 1, F32)], [0; 2])
    }));
    assert_eq!(gpu.download::<f32>(output, 3), [0.0, 1.0, 2.0]);
    assert!(
        gpu.download::<u8>(bytes, 3 * share)
            .into_iter()
            .enumerate()
            .all(|(i, byte)| usize::from(byte) == i / share)
    );

    let [next, previous] = [1, 2].map(|step| (rank as i32 + step) % 3);
    ok(group(|| {
        assert_eq!([comm.send(input, 1, F32, next), comm.receive(output, 1, F32, previous)], [0; 2])
    }));
    assert_eq!(gpu.download::<f32>(output, 1), [previous as f32]);

    // In bf16, 256 + 1 rounds back to 256, twice; the exact sum, 258, could be held.
    let half = gpu.buffer(&[if rank == 1 { 0x4380u16 } else { 0x3F80 }]);
    ok(comm.all_reduce(half, half, 1, BF16, SUM));
    assert_eq!(gpu.download::<u16>(half, 1), [0x4380]);

    let pair = comm.split(if rank == 1 { -1 } else { 5 }, -(rank as i32));
    assert_eq!(pair.as_ref().map(Comm::rank_and_count), [Some([1, 2]), None, Some([0, 2])][rank]);
    if let Some(pair) = pair {
        assert_eq!(pair.settle(pair.all_gather(input, output, 1, F32)), 0);
        assert_eq!(gpu.download::<f32>(output, 2), [2.0, 0.0]);
        pair.close();
    }
    comm.close();
}

#[test]
fn every_operation_works_among_processes_and_among_threads() {
    for (seed, blocking) in [(0, true), (1, false), (2, false)] {
        let run = |id, rank| {
            let gpu = Gpu::new(rank);
            let (comm, code) = Comm::start(&gpu, id, rank, 3, blocking);
            assert_eq!([code, comm.settle(code)], [if blocking { 0 } else { IN_PROGRESS }, 0]);
            suite(&gpu, comm, rank);
        };
        Simulator::new().seed(seed).run_ranks(3, |rank| run(Id::shared(rank, 3), rank));
        Simulator::new().seed(seed).run(|| {
            let id = Id::new();
            on_threads(3, |rank| run(id, rank));
        });
    }
}

#[test]
fn a_swapped_order_is_a_mismatch() {
    twins(Finding::Mismatch, 2, |planted, rank, gpu, comm| {
        let (input, output) = (gpu.buffer(&[1f32; 2]), gpu.allocate(8));
        for gathers in if planted && rank == 1 { [false, true] } else { [true, false] } {
            let code = if gathers {
                comm.all_gather(input, output, 1, F32)
            } else {
                comm.reduce_scatter(input, output, 1, F32, SUM)
            };
            assert_eq!(code, 0);
        }
    });
}

#[test]
fn a_swapped_order_across_communicators_is_a_deadlock() {
    twins(Finding::Deadlock, 2, |planted, rank, gpu, comm| {
        let mut comms = [comm.on(gpu), comm.split(0, 0).unwrap()];
        let buffers = [(); 2].map(|()| gpu.buffer(&[1f32]));
        comms.rotate_left(usize::from(planted && rank == 1));
        for (comm, buffer) in comms.iter().zip(buffers) {
            assert_eq!(comm.all_reduce(buffer, buffer, 1, F32, SUM), 0);
        }
    });
}

#[test]
fn the_order_matters_whichever_thread_made_the_communicators() {
    crate::twins(Finding::Deadlock, |planted| {
        let ids = [Id::new(), Id::new()];
        let run = |rank| {
            let gpu = Gpu::new(rank);
            let mut comms = ids.map(|id| {
                let join = || Comm::start(&Gpu::new(rank), id, rank, 2, true).0;
                thread::scope(|scope| scope.spawn(join).join().unwrap())
            });
            comms.rotate_left(usize::from(planted && rank == 1));
            for comm in &comms {
                let buffer = gpu.buffer(&[1f32]);
                assert_eq!(comm.on(&gpu).all_reduce(buffer, buffer, 1, F32, SUM), 0);
            }
            gpu.context.synchronize().unwrap();
        };
        on_threads(2, run);
    });
}

/// Two calls on two streams, with no event between them unless `ordered`.
fn on_two_streams(gpu: &Gpu, first: &Comm, second: &Comm, ordered: bool) {
    let (other, buffers) = (gpu.fork(), [(); 2].map(|()| gpu.buffer(&[1f32])));
    assert_eq!(first.all_reduce(buffers[0], buffers[0], 1, F32, SUM), 0);
    if ordered {
        other.wait_for(gpu);
    }
    assert_eq!(second.on(&other).all_reduce(buffers[1], buffers[1], 1, F32, SUM), 0);
}

#[test]
fn calls_on_different_communicators_need_one_order_on_the_gpu() {
    twins(Finding::Misuse, 2, |planted, _, gpu, comm| {
        on_two_streams(gpu, comm, comm, false);
        on_two_streams(gpu, comm, &comm.split(0, 0).unwrap(), !planted);
    });
}

#[test]
fn nccl_gives_that_order_on_request_from_2_26() {
    let unordered = || {
        // SAFETY: no other thread of this child is running code that reads the environment.
        unsafe { std::env::set_var("NCCL_LAUNCH_ORDER_IMPLICIT", "1") };
        let gpu = Gpu::new(0);
        let [first, second] = [(); 2].map(|()| Comm::start(&gpu, Id::new(), 0, 1, true).0);
        on_two_streams(&gpu, &first, &second, false);
    };
    Simulator::new().nccl_version(22_602).run(unordered);
    Simulator::new().nccl_version(22_501).expect(Finding::Misuse, unordered);
}

#[test]
fn communicators_are_finalized_one_at_a_time_or_as_a_group() {
    crate::twins(Finding::Misuse, |planted| {
        let gpu = Gpu::new(0);
        let comms = [(); 4].map(|()| {
            let (comm, code) = Comm::start(&gpu, Id::new(), 0, 1, false);
            assert_eq!(comm.settle(code), 0);
            comm
        });
        let code = group(|| assert_eq!([comms[0].finalize(), comms[1].finalize()], [0; 2]));
        assert_eq!([comms[0].settle(code), comms[1].settle(code), comms[2].finalize()], [0, 0, IN_PROGRESS]);
        if !planted {
            assert_eq!(comms[2].settle(IN_PROGRESS), 0);
        }
        assert_eq!(comms[3].settle(comms[3].finalize()), 0);
    });
}

#[test]
fn non_blocking_communicators_need_nccl_2_27_3() {
    let start = |blocking| {
        let (comm, code) = Comm::start(&Gpu::new(0), Id::new(), 0, 1, blocking);
        assert_eq!(comm.settle(code), 0);
    };
    Simulator::new().nccl_version(22_703).run(|| start(false));
    Simulator::new().nccl_version(22_605).run(|| start(true));
    Simulator::new().nccl_version(22_605).expect(Finding::Misuse, || start(false));
}

#[test]
fn threads_on_one_gpu_are_ranks_of_their_own() {
    Simulator::new().run(|| {
        // SAFETY: no other thread of this child is running code that reads the environment.
        unsafe { std::env::set_var("NCCL_MULTI_RANK_GPU_ENABLE", "1") };
        let id = Id::new();
        on_threads(3, |rank| {
            let gpu = Gpu::new(0);
            suite(&gpu, Comm::start(&gpu, id, rank, 3, true).0, rank);
        });
    });
}

#[test]
fn sends_in_a_ring_deadlock_unless_grouped_with_their_receives() {
    twins(Finding::Deadlock, 3, |planted, rank, gpu, comm| {
        let (input, output) = (gpu.buffer(&[1f32]), gpu.allocate(4));
        let [next, previous] = [1, 2].map(|step| (rank as i32 + step) % 3);
        let exchange =
            || assert_eq!([comm.send(input, 1, F32, next), comm.receive(output, 1, F32, previous)], [0; 2]);
        if planted { exchange() } else { assert_eq!(group(exchange), 0) }
    });
}

#[test]
fn a_receive_of_another_size_is_a_mismatch() {
    twins(Finding::Mismatch, 2, |planted, rank, gpu, comm| {
        let buffer = gpu.buffer(&[1f32; 2]);
        let count = 1 + usize::from(planted);
        assert_eq!(
            if rank == 0 { comm.send(buffer, 1, F32, 1) } else { comm.receive(buffer, count, F32, 0) },
            0
        );
    });
}

#[test]
fn a_short_output_is_an_overrun() {
    twins(Finding::Overrun, 2, |planted, _, gpu, comm| {
        assert_eq!(
            comm.all_gather(gpu.buffer(&[1f32]), gpu.allocate(if planted { 4 } else { 8 }), 1, F32),
            0
        );
    });
}

#[test]
fn an_event_recorded_inside_a_group_does_not_cover_it() {
    twins(Finding::StreamRace, 2, |planted, _, gpu, comm| {
        let (consumer, buffer) = (gpu.fork(), gpu.buffer(&[1f32]));
        let code = group(|| {
            assert_eq!(comm.all_reduce(buffer, buffer, 1, F32, SUM), 0);
            consumer.wait_for(gpu);
        });
        assert_eq!(code, 0);
        if !planted {
            consumer.wait_for(gpu);
        }
        consumer.add_one(buffer, buffer, 1);
    });
}

#[test]
fn a_non_blocking_call_is_on_its_stream_only_once_it_is_no_longer_in_progress() {
    crate::twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let (consumer, buffer) = (gpu.fork(), gpu.buffer(&[1f32]));
        let (comm, code) = Comm::start(&gpu, Id::new(), 0, 1, false);
        assert_eq!([comm.settle(code), comm.all_reduce(buffer, buffer, 1, F32, SUM)], [0, IN_PROGRESS]);
        consumer.wait_for(&gpu);
        assert_eq!(comm.settle(IN_PROGRESS), 0);
        if !planted {
            consumer.wait_for(&gpu);
        }
        consumer.add_one(buffer, buffer, 1);
    });
}

#[test]
fn a_communicator_in_progress_may_not_be_used() {
    crate::twins(Finding::Misuse, |planted| {
        let gpu = Gpu::new(0);
        let (comm, code) = Comm::start(&gpu, Id::new(), 0, 1, false);
        if !planted {
            comm.settle(code);
        }
        assert_eq!(comm.rank_and_count(), [0, 1]);
    });
}

#[test]
fn work_goes_on_while_the_host_waits_elsewhere_and_a_slow_peer_is_no_deadlock() {
    Simulator::new().run(|| {
        let (id, barrier) = (Id::new(), std::sync::Barrier::new(2));
        let run = |rank| {
            let gpu = Gpu::new(rank);
            let (comm, buffer) = (Comm::start(&gpu, id, rank, 2, true).0, gpu.buffer(&[1f32]));
            thread::sleep(Duration::from_millis(500 * rank as u64));
            assert_eq!(comm.all_reduce(buffer, buffer, 1, F32, SUM), 0);
            if rank == 0 {
                assert_eq!(gpu.download::<f32>(buffer, 1), [2.0]);
            }
            barrier.wait();
        };
        on_threads(2, run);
    });
}

#[test]
fn a_peer_that_never_comes_exhausts_the_patience() {
    Simulator::new().patience(Duration::from_millis(50)).expect(Finding::Deadlock, || {
        Comm::start(&Gpu::new(0), Id::new(), 0, 2, true);
    });
}

#[test]
fn a_dead_peer_is_an_asynchronous_error_and_an_abort_frees_the_stream() {
    Simulator::new().run_ranks(2, |rank| {
        let (gpu, comm) = Comm::world(rank, 2);
        if rank == 1 {
            std::process::exit(0);
        }
        let buffer = gpu.buffer(&[1f32]);
        assert_eq!(comm.all_reduce(buffer, buffer, 1, F32, SUM), 0);
        let done = gpu.stream.record_event(None).unwrap();
        while comm.state() == 0 {}
        assert_eq!((comm.state(), done.is_complete()), (REMOTE_ERROR, false));
        comm.abort();
        done.synchronize().unwrap();
    });
}

#[test]
fn a_rank_may_leave_while_others_are_still_joining() {
    Simulator::new().run_ranks(8, |rank| Comm::world(rank, 8).1.close());
}

#[test]
fn two_ranks_share_a_gpu_only_on_request() {
    let cases = [
        ("NCCL_DEBUG", ["WARN", "WARN"], 23000, INVALID_USAGE),
        ("NCCL_HOSTID", ["a", "a"], 23000, INVALID_USAGE),
        ("NCCL_HOSTID", ["a", "b"], 22700, 0),
        ("NCCL_MULTI_RANK_GPU_ENABLE", ["1", "1"], 22700, INVALID_USAGE),
        ("NCCL_MULTI_RANK_GPU_ENABLE", ["1", "1"], 23000, 0),
    ];
    for (name, values, version, want) in cases {
        Simulator::new().nccl_version(version).run_ranks(2, |rank| {
            // SAFETY: no other thread of this child is running code that reads the environment.
            unsafe { std::env::set_var(name, values[rank]) };
            assert_eq!(Comm::start(&Gpu::new(0), Id::shared(rank, 2), rank, 2, true).1, want);
            assert_eq!(nccl::last_error().contains("Duplicate GPU"), want != 0);
        });
    }
}
