//! Writes a month of a node's history as the service would, for `cargo xtask bench history`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use qptrace_detect::{Detector, Finding};
use qptrace_trace::pieces::Pieces;
use qptrace_trace::*;

use crate::session::outputs::Index;

/// The passes of one day.
const DAY: u64 = 4 * 86_400;
const DAYS_OF_EACH_RUN: [u64; 4] = [7, 9, 7, 7];
/// These are passes of each day. All queues are busy around the day's stall, which stops one queue.
const BUSY: std::ops::Range<u64> = 40_000..40_240;
const STALL: std::ops::Range<u64> = 40_100..40_140;
const MAX_SIZE: u64 = 256 << 20;

pub fn write(directory: &Path, queues: u32) -> Result<()> {
    let mut first_day = 0;
    for days in DAYS_OF_EACH_RUN {
        run(directory, queues, first_day * DAY..(first_day + days) * DAY)?;
        first_day += days;
    }
    Ok(())
}

fn run(directory: &Path, queues: u32, passes: std::ops::Range<u64>) -> Result<()> {
    let time = |pass: u64| BootTime(0) + Duration::from_millis(250 * pass);
    let header = Header {
        format: FORMAT,
        host: "node".into(),
        started: time(passes.start),
        wall_offset_ns: 1_800_000_000_000_000_000,
        ..Header::default()
    };
    let destination = Destination {
        path: directory.to_owned(),
        max_size: MAX_SIZE,
        overwrite: false,
    };
    let mut index = Index::start(destination.clone(), &header)?;
    let mut pieces = Pieces::new(destination, header.clone())?;
    let mut detector = Detector::new(header);
    let mut tails = vec![0; queues as usize];
    for pass in passes {
        let t = time(pass);
        let of_day = pass % DAY;
        let mut records = Vec::new();
        let begins_piece = !pieces.is_open() || (of_day == 0 && pieces.should_end());
        if begins_piece {
            pieces.start_next()?;
            let open = (0..queues.into()).map(QueueId).collect();
            records.push(Record::Frame {
                t,
                dropped: 0,
                open,
            });
            records.extend((0..queues).map(|number| queue(t, number)));
        }
        if begins_piece || (BUSY.start..=BUSY.end).contains(&of_day) {
            for (number, tail) in (0..).zip(&mut tails) {
                let is_stalled = STALL.contains(&of_day) && u64::from(number) == pass / DAY;
                if !is_stalled {
                    // Steps that vary keep the trace from compressing better than a real one.
                    *tail += 1 + (number ^ pass as u32).wrapping_mul(0x9e37_79b9) % 61;
                }
                records.push(sample(t, number, *tail, BUSY.contains(&of_day).into()));
            }
        }
        records.push(Record::Tick {
            t,
            took_us: 900 + pass * pass % 211,
        });
        for record in &records {
            detector.push(record);
        }
        let news = detector.take_news();
        pieces.note_finding(news.iter().map(Finding::gravity).max());
        pieces.write(&records)?;
        index.update(&detector, &news);
    }
    let end = Record::End {
        t: detector.now(),
        command_status: None,
        cpu_ms: None,
    };
    detector.push(&end);
    pieces.write(&[end])?;
    index.finish(&detector);
    Ok(pieces.close()?)
}

fn queue(t: BootTime, number: u32) -> Record {
    let info = QueueInfo {
        device: "mlx5_0".into(),
        port: Some(1),
        lqpn: Some(Qpn(64 + number)),
        qp_type: Some(QpType::RC),
        owner: Some("nvme_rdma".into()),
        ..QueueInfo::default()
    };
    Record::Queue {
        t,
        id: QueueId(number.into()),
        info: info.into(),
    }
}

fn sample(t: BootTime, number: u32, tail: u32, outstanding: u32) -> Record {
    let sample = Sample {
        ring: Some(Ring::free_running(tail + outstanding, tail, 85)),
        signaled: Some(outstanding),
        qp_state: Some(QpState::Rts),
        ..Sample::default()
    };
    Record::Sample {
        t,
        id: QueueId(number.into()),
        sample: sample.into(),
    }
}
