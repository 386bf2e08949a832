//! What a scan believes of a watch's file.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use qptrace_trace::{QueueId, Ring};

use super::*;

const NOW: BootTime = BootTime(500_000_000_000);

fn queue() -> QueueInfo {
    QueueInfo {
        device: "mlx5_0".into(),
        lqpn: Some(Qpn(87)),
        ..QueueInfo::default()
    }
}

fn sample(tail: u32) -> Sample {
    Sample {
        ring: Some(Ring::free_running(9, tail, 85)),
        signaled: Some(1),
        ..Sample::default()
    }
}

/// Whether a queue with this tail is dated, after `spoil` has had the file and its directory.
fn is_dated(written: BootTime, tail: u32, spoil: impl FnOnce(&Path, &Path)) -> bool {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("qptrace");
    let stall = Stall {
        queue: name(&queue()),
        position: position(&sample(4)),
        is_of_ring: true,
        since: BootTime(7),
        is_lower_bound: false,
    };
    let (path, stalls) = (FILES.path_of_this_run(&directory), vec![stall]);
    FILES
        .publish(&directory, &Seen { t: written, stalls })
        .unwrap();
    spoil(&path, &directory);
    let (t, id, info, sample) = (NOW, QueueId(1), queue().into(), sample(tail).into());
    let mut records = vec![
        Record::Queue { t, id, info },
        Record::Sample { t, id, sample },
    ];
    StallReader::start(directory)
        .unwrap()
        .date(t, Duration::MAX, &mut records);
    matches!(
        records[2..],
        [Record::Outstanding {
            since: BootTime(7),
            ..
        }]
    )
}

#[test]
fn only_a_fresh_file_about_the_same_standstill_dates_a_queue() {
    assert!(is_dated(NOW, 4, |_, _| {}));
    assert!(!is_dated(NOW, 5, |_, _| {}));
    assert!(!is_dated(BootTime(1), 4, |_, _| {}));
}

#[test]
fn a_file_that_others_can_write_or_that_is_no_file_is_not_read() {
    let open_up = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    assert!(!is_dated(NOW, 4, |file, _| open_up(file)));
    assert!(!is_dated(NOW, 4, |_, directory| open_up(directory)));
    assert!(!is_dated(NOW, 4, |file, _| fs::write(file, "{").unwrap()));
    assert!(!is_dated(NOW, 4, |file, _| {
        fs::remove_file(file).unwrap();
        nix::unistd::mkfifo(file, nix::sys::stat::Mode::S_IRWXU).unwrap();
    }));
}
