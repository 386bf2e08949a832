//! What a queue serves, and the evidence for a storage client that has lost its connection.

use qptrace_detect::{Finding, LostConnection, Reason, Subject};
use qptrace_trace::{Blocked, Serves, ServiceKind};

use super::{Account, Step, reason_line};
use crate::render::names::{self, counted};

const NAMED: usize = 4;

/// `a, b, c, d and 3 more`
fn some_of(names: &[String]) -> String {
    if names.len() <= NAMED {
        return names.join(", ");
    }
    format!(
        "{} and {} more",
        names[..NAMED].join(", "),
        names.len() - NAMED
    )
}

/// `disk nvme0n1, mounted at /scratch`
fn storage(serves: &Serves) -> Option<String> {
    let noun = if serves.disks.len() == 1 {
        "disk"
    } else {
        "disks"
    };
    let disks = (!serves.disks.is_empty()).then(|| format!("{noun} {}", some_of(&serves.disks)));
    let mounts = (!serves.mounts.is_empty()).then(|| some_of(&serves.mounts));
    match (disks, mounts) {
        (Some(disks), Some(mounts)) => Some(format!("{disks}, mounted at {mounts}")),
        (disks, mounts) => disks.or(mounts),
    }
}

/// `nvme0 queue 1 (disk nvme0n1, mounted at /scratch)`
pub fn serves(serves: &Serves) -> String {
    let mut words = serves.to_string();
    match (serves.kind, serves.queue) {
        (_, None) => {}
        (ServiceKind::Nvme, Some(0)) => words += " admin queue",
        (ServiceKind::Nvme, Some(queue)) => words += &format!(" queue {queue}"),
        (_, Some(channel)) => words += &format!(" channel {channel}"),
    }
    if let Some(storage) = storage(serves) {
        words += &format!(" ({storage})");
    }
    words
}

/// `None` for an interface's queue, since the headline names the interface.
pub fn what_queue_serves(finding: &Finding) -> Option<String> {
    let Subject::Queue(_, info) = &finding.subject else {
        return None;
    };
    let served = info
        .serves
        .as_deref()
        .filter(|served| served.kind != ServiceKind::Netdev)?;
    Some(format!("It serves {}.", serves(served)))
}

fn blocked_tasks(blocked: &Blocked) -> String {
    let commands = some_of(&blocked.commands);
    match blocked.tasks {
        0 => "No task is seen to be blocked on it.".to_owned(),
        1 => format!("At least 1 task is blocked on it: {commands}."),
        count => format!("At least {count} tasks are blocked on it: {commands}."),
    }
}

pub(super) fn consumer_down(finding: &Finding, connection: &LostConnection) -> Account {
    let info = finding.info();
    let attempts = connection.reconnect_attempts.filter(|count| *count > 0);
    let attempts = attempts.map(|count| {
        format!(
            "It is reconnecting, and has made {}.",
            counted(count, "attempt")
        )
    });
    let storage = info.and_then(|info| storage(info.serves.as_deref()?));
    let storage = storage.map(|storage| format!("It serves {storage}."));
    let blocked = connection.blocked.as_ref().map(blocked_tasks);

    let peer = info
        .and_then(|info| names::text(&info.peer))
        .unwrap_or("its server".to_owned());
    let next = match Step::see_parent(finding) {
        Some(next) => next,
        None if finding.reason == Reason::NoOwnFault => format!(
            "see whether {peer} is up and still offers it, and run \"dmesg | qptrace explain\" for its answer."
        )
        .into(),
        None => format!("see which interface leads there, with \"ip route get {peer}\".").into(),
    };
    Account::new([attempts, storage, blocked, reason_line(finding)], next)
}
