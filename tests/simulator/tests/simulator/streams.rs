//! Order among streams and the host, and the lives of buffers.

use cudarc::driver::result;
use zero_simulator::{Finding, Simulator};

use crate::cuda::{Gpu, free_pinned};
use crate::twins;

#[test]
fn a_dropped_event_wait_is_a_race() {
    twins(Finding::StreamRace, |planted| {
        let producer = Gpu::new(0);
        let consumer = producer.fork();
        let [a, b, c] = [(); 3].map(|()| producer.buffer(&[1f32; 100]));
        producer.add_one(b, a, 100);
        if !planted {
            consumer.wait_for(&producer);
        }
        consumer.add_one(c, b, 100);
        producer.context.synchronize().unwrap();
        assert_eq!(consumer.download::<f32>(c, 100), [3.0; 100]);
    });
}

#[test]
fn a_buffer_reused_before_its_last_reader_is_a_race() {
    twins(Finding::StreamRace, |planted| {
        let owner = Gpu::new(0);
        let readers = [owner.fork(), owner.fork()];
        let pooled = owner.buffer(&[1f32; 100]);
        let outputs = [(); 2].map(|()| owner.allocate(400));
        readers[0].add_one(outputs[0], pooled, 100);
        readers[1].add_one(outputs[1], pooled, 100);
        readers[usize::from(planted)..].iter().for_each(|reader| owner.wait_for(reader));
        owner.upload(pooled + 396, &[7f32]);
        owner.context.synchronize().unwrap();
        assert_eq!(owner.download::<f32>(outputs[0], 100), [2.0; 100]);
    });
}

#[test]
fn neighbours_race_only_if_they_share_a_byte() {
    twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let buffer = gpu.allocate(16);
        gpu.upload(buffer, &[1u8; 7]);
        gpu.fork().upload(buffer + 7 - u64::from(planted), &[2u8; 9]);
    });
}

#[test]
fn an_event_covers_only_what_came_before_it() {
    twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let (other, buffer) = (gpu.fork(), gpu.allocate(4));
        let event = gpu.stream.record_event(None).unwrap();
        gpu.upload(buffer, &[1f32]);
        if !planted {
            event.record(&gpu.stream).unwrap();
        }
        other.stream.wait(&event).unwrap();
        event.record(&gpu.stream).unwrap();
        other.upload(buffer, &[2f32]);
    });
}

#[test]
fn the_host_orders_streams_by_polling() {
    twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let buffer = gpu.allocate(4);
        gpu.upload(buffer, &[1f32]);
        let event = gpu.stream.record_event(None).unwrap();
        while !planted && !event.is_complete() {}
        gpu.fork().upload(buffer, &[2f32]);
    });
}

#[test]
fn the_legacy_stream_waits_for_all_but_non_blocking_streams() {
    twins(Finding::StreamRace, |planted| {
        let gpu = Gpu::new(0);
        let (legacy, other) = (gpu.legacy(), if planted { gpu.fork() } else { gpu.per_thread() });
        let buffer = gpu.buffer(&[0f32]);
        for stream in [&other, &legacy, &other, &legacy] {
            stream.add_one(buffer, buffer, 1);
        }
        assert_eq!(legacy.download::<f32>(buffer, 1), [4.0]);
    });
}

#[test]
fn a_pinned_source_is_in_use_until_the_host_has_waited() {
    twins(Finding::HostRace, |planted| {
        let gpu = Gpu::new(0);
        let (staging, buffer) = (gpu.pinned(4), gpu.allocate(32));
        for half in 0..2u8 {
            staging.fill(half.into());
            gpu.upload(buffer + 16 * u64::from(half), staging);
            if !planted {
                gpu.stream.synchronize().unwrap();
            }
        }
        assert_eq!(gpu.download::<f32>(buffer, 8), [0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0]);
    });
}

#[test]
fn pinned_memory_may_pass_through_a_stream_untouched_by_the_host() {
    Simulator::new().run(|| {
        let gpu = Gpu::new(0);
        let (staging, from, to) = (gpu.pinned(2), gpu.buffer(&[5f32, 6.0]), gpu.allocate(8));
        gpu.download_into(staging, from);
        gpu.upload(to, staging);
        assert_eq!(gpu.download::<f32>(to, 2), [5.0, 6.0]);
        assert_eq!(staging, [5.0, 6.0]);
    });
}

#[test]
fn a_pageable_source_is_staged_at_once() {
    Simulator::new().run(|| {
        let gpu = Gpu::new(0);
        let (mut values, buffer) = (vec![1f32; 4], gpu.allocate(16));
        gpu.upload(buffer, &values);
        values.fill(2.0);
        assert_eq!(gpu.download::<f32>(buffer, 4), [1.0; 4]);
    });
}

#[test]
fn pinned_memory_may_not_be_freed_under_a_copy() {
    twins(Finding::UseAfterFree, |planted| {
        let gpu = Gpu::new(0);
        let staging = gpu.pinned(1);
        gpu.download_into(staging, gpu.buffer(&[1f32]));
        if !planted {
            gpu.stream.synchronize().unwrap();
        }
        free_pinned(staging).result().unwrap();
    });
}

#[test]
fn a_free_must_follow_uses_on_other_streams() {
    twins(Finding::UseAfterFree, |planted| {
        let owner = Gpu::new(0);
        let (user, buffer) = (owner.fork(), owner.buffer(&[0f32; 8]));
        user.add_one(buffer, buffer, 8);
        if !planted {
            owner.wait_for(&user);
        }
        owner.free(buffer);
    });
}

#[test]
fn a_stream_ordered_allocation_must_precede_uses_on_other_streams() {
    twins(Finding::StreamRace, |planted| {
        let owner = Gpu::new(0);
        let user = owner.fork();
        // SAFETY: the stream is live.
        let buffer = unsafe { result::malloc_async(owner.stream.cu_stream(), 4) }.unwrap();
        if !planted {
            user.wait_for(&owner);
        }
        user.upload(buffer, &[1f32]);
    });
}

#[test]
fn a_second_free_is_caught() {
    twins(Finding::UseAfterFree, |planted| {
        let gpu = Gpu::new(0);
        let buffer = gpu.allocate(4);
        (0..=u8::from(planted)).for_each(|_| gpu.free(buffer));
    });
}

#[test]
fn a_copy_past_the_end_is_an_overrun() {
    twins(Finding::Overrun, |planted| {
        let gpu = Gpu::new(0);
        gpu.upload(gpu.allocate(10) + u64::from(planted), &[0u8; 10]);
    });
}

#[test]
fn unwritten_bytes_may_be_copied_but_not_seen() {
    twins(Finding::Unwritten, |planted| {
        let gpu = Gpu::new(0);
        let (from, to) = (gpu.allocate(8), gpu.buffer(&[0u8; 8]));
        gpu.upload(from, &[9u8; 5]);
        gpu.copy(to, from, 8);
        assert_eq!(gpu.download::<u8>(to, 5 + usize::from(planted)), [9; 5]);
    });
}
